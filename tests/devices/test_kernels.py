"""Kernels that only CUDA has get the rules, the reruns and the capsules of the CPU's."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from traced_runs import assert_unchanged, diagnose

import whynan
from whynan import cli

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def needs_cudas_kernels(device):
    if device not in ("sim", "cuda"):
        pytest.skip("needs CUDA's kernels")


def replays(finding, capsys):
    cli.main(["replay", finding.capsule])
    return "whynan: reproduced" in capsys.readouterr().err


@pytest.mark.parametrize("training", [False, True])
def test_cudnns_batch_norm(device, training, tmp_path, capsys):
    def program():
        x, ones = torch.randn(4, 3, 2, 2).to(device), torch.ones(3, device=device)
        x, weight, variance = (x, ones * 3e38, ones) if training else (x, ones, ones * -0.01)
        y = torch.cudnn_batch_norm(x, weight, ones, ones * 0, variance, training, 0.1, 1e-5)[0]  # origin
        whynan.check(y)

    finding = diagnose(program, capsule=tmp_path)
    assert finding.cause == ("overflow" if training else "domain")
    assert replays(finding, capsys)


def test_efficient_attention(device, tmp_path, capsys):
    def program():
        x = torch.full((1, 2, 8, 8), 1e30, device=device)
        whynan.check(aten._scaled_dot_product_efficient_attention(x, x, x, None, True)[0])  # origin

    finding = diagnose(program, capsule=tmp_path)
    assert (finding.cause, finding.float64_avoids) == ("overflow", True)
    assert replays(finding, capsys)


def test_dropout_that_overflows(device, tmp_path, capsys):
    def program():
        x = torch.full((64,), 6e4, device=device, dtype=torch.float16, requires_grad=True)
        y = F.dropout(x, 0.5)  # origin
        whynan.check(y)

    finding = diagnose(program, capsule=tmp_path)
    assert (finding.cause, finding.origin.op) == ("overflow", "dropout")
    assert finding.fix.edits and replays(finding, capsys)


def test_a_recurrent_layer_that_overflows(device):
    def program():
        layer = nn.RNN(2, 2, nonlinearity="relu").to(device).requires_grad_(False)
        for weight in layer.parameters():
            weight.fill_(10)
        x, state = torch.ones(40, 1, 2, device=device), torch.zeros(1, 1, 2, device=device)
        settings = 4, None, state, None, 0, 2, 0, 1, False, 0.0, False, False, [], None
        y = torch._cudnn_rnn(x, list(layer.parameters()), *settings)[0]  # origin
        whynan.check(y)

    finding = diagnose(program)
    assert (finding.cause, finding.float64_avoids) == ("overflow", True)


@pytest.mark.parametrize("kernel", ["efficient", "cudnn"])
def test_a_pass_through_attention_leaves_the_device_alive(device, kernel):
    def program():
        x = torch.randn(1, 2, 16, 16).to(device, torch.bfloat16).requires_grad_()
        getattr(aten, f"_scaled_dot_product_{kernel}_attention")(x * 1, x, x, None, True)[0].sum().backward()
        return x.grad.isfinite().all().item()

    assert_unchanged(program)
