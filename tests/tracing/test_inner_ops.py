"""An op that calls other ops gives the same result under the tracer, whose handler turns autocast off."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from traced_runs import assert_unchanged, diagnose

import whynan


@torch.library.custom_op("inner_ops::square", mutates_args=())
def square(x: torch.Tensor) -> torch.Tensor:
    return x @ x


@torch.library.custom_op("inner_ops::wide_square", mutates_args=())
def wide_square(x: torch.Tensor) -> torch.Tensor:
    return x @ x


torch.library.register_autocast("inner_ops::wide_square", "cpu", torch.float32)


def with_autocast_off(x):
    with torch.autocast("cpu", enabled=False):
        return torch.einsum("ij,jk", x, x), square(x)


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def under_another_mode(x):
    with Passing():
        return torch.einsum("ij,jk", x, x), square(x)


UNDER_AUTOCAST = {
    "einsum": lambda x: torch.einsum("ij,jk", x, x),
    "gru": lambda x: nn.GRU(4, 4)(x),
    "encoder": lambda x: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()(x[None]),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "cdist": lambda x: torch.cdist(x, x, compute_mode="use_mm_for_euclid_dist"),
    "bilinear": lambda x: nn.Bilinear(4, 4, 2)(x, x),
    "affine_grid": lambda x: F.affine_grid(x[None, :2, :3], (1, 1, 3, 3), align_corners=True),
    "custom op": square,
    "custom op with an autocast rule": wide_square,
    "autocast off": with_autocast_off,
    "another mode": under_another_mode,
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", UNDER_AUTOCAST)
def test_autocast_reaches_the_same_inner_ops(name, mode):
    def program():
        with mode(), torch.autocast("cpu"):
            return UNDER_AUTOCAST[name](torch.randn(4, 4))

    assert_unchanged(program)


def test_an_overflow_that_autocast_causes_inside_an_op_is_found_in_inference_mode():
    def program():
        x = torch.full((2, 2), 300.0)
        with torch.inference_mode(), torch.autocast("cpu", torch.float16):
            whynan.check(torch.einsum("ij,jk", x, x))  # origin

    diagnose(program)


def test_a_view_that_is_made_in_inference_mode_counts_writes_to_its_base():
    def program():
        base = torch.ones(2, 2)
        with torch.inference_mode():
            base.flatten().add_(1)
        return base._version

    assert_unchanged(program)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("function", [lambda x: 2 / x, lambda x: x.sin() * 0.5 + 0.5])
def test_a_torchscript_graph_with_constants_is_optimized_and_run(function):
    def program():
        x = torch.rand(3)
        traced = torch.jit.trace(function, x, check_trace=False)
        return [traced(x) for _ in range(3)]

    assert_unchanged(program)
