"""The blame follows each element, whatever it passes through."""

import copy
import io
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from traced_runs import diagnose, failure, leaf, mark, related, remarks

import whynan


def mixed():
    """Row 0 has an earlier NaN that the tests discard, row 1 the one that they use. Row 2 is clean."""
    decoy = torch.tensor([1.0, -1.0]).log()  # decoy
    culprit = torch.tensor([1.0, -1.0]).sqrt()  # origin
    return torch.stack([decoy, culprit, torch.ones(2)])


def written_in_place(x):
    target = torch.zeros(5, 2)
    target[1:4] = x
    target[1].zero_()
    return target


ROUTES = {
    "view": lambda x: x.T[:, 1],
    "reshape of a copy": lambda x: x.T.reshape(-1)[4:],
    "arithmetic": lambda x: (x * 2 + x.tanh())[1],
    "cat": lambda x: torch.cat([x.flip(0), x])[1],
    "index": lambda x: x[torch.tensor([2, 1])],
    "gather": lambda x: x.gather(0, torch.tensor([[0, 1]])),
    "scatter": lambda x: torch.zeros(3, 2).scatter(0, torch.tensor([[2, 2], [0, 0]]), x)[0],
    "index_add": lambda x: torch.zeros(2, 2).index_add_(0, torch.tensor([0, 1, 1]), x)[1],
    "where": lambda x: torch.where(torch.tensor([[False], [True], [True]]), x, 0),
    "in-place writes": written_in_place,
    "matmul": lambda x: (x @ torch.ones(2, 4))[1:],
    "softmax": lambda x: x.softmax(1)[1],
    "sum": lambda x: x.sum(1)[1:],
    "convolution": lambda x: nn.Conv1d(1, 2, 2)(x[:, None])[1],
    "cast": lambda x: x.half().double()[1],
    "complex view": lambda x: torch.view_as_complex(x)[1:] * 1j,
    "dropout": lambda x: nn.functional.dropout(x, 0.1)[1],
    "foreach": lambda x: torch._foreach_mul(list(x.unbind()), 2.0)[1],
    "sparse": lambda x: (x.to_sparse() * 2).to_dense()[1],
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_decoy_in_the_same_tensor_is_not_blamed(route):
    error = failure(lambda: whynan.check(ROUTES[route](mixed())))
    assert [mark(finding.origin) for finding in error.findings] == ["origin"]


def test_independent_origins_are_each_reported_earliest_first():
    def program():
        first = leaf(-1.0).log()  # first
        second = leaf(2.0).acos()  # second
        (second + first).sum().backward()

    assert [mark(finding.origin) for finding in failure(program).findings] == ["first", "second"]


def test_a_value_that_rests_for_many_steps_keeps_its_origin():
    def program():
        model, memory = nn.Linear(2, 1), torch.ones(50, 2)
        optimizer = torch.optim.Adam(model.parameters())
        memory[40] = torch.zeros(2) / 0  # origin
        for row in memory:
            optimizer.zero_grad()
            model(row).sum().backward()
            optimizer.step()

    finding = diagnose(program, evidence_budget=4096)
    assert (finding.step, finding.cause) == (0, "divide-by-zero")


def test_an_overwritten_storage_forgets_its_old_origin():
    def program():
        x = torch.zeros(2).log()
        x.fill_(2).acos_()  # origin
        whynan.check(x)

    assert diagnose(program).elements.operands[0].value == "2"


def test_a_long_loop_is_folded():
    def program():
        state = leaf(-1.0).sqrt()  # origin
        for _ in range(1200):
            state = state * 0.5
            state = state + 1
        state.sum().backward()

    finding = diagnose(program)
    assert max(hop.repeats for hop in finding.spread) == 1200
    assert len(str(finding).splitlines()) < 30


def test_a_value_from_before_the_trace_blames_no_line():
    model = nn.Linear(2, 1)
    model.weight.data[0, 0] = math.nan
    finding = failure(lambda: model(torch.ones(2)).sum().backward()).finding
    assert (finding.origin, finding.cause) == (None, None)
    assert "weight already held NaN" in finding.headline


def test_a_write_through_numpy_does_not_put_the_blame_on_the_next_op():
    def program():
        x = torch.ones(3)
        x.numpy()[1] = np.nan
        whynan.check(x.sqrt())

    assert failure(program).finding.origin is None


def saved_with_nan():
    file = io.BytesIO()
    torch.save(torch.tensor([1.0, math.nan]), file)
    return io.BytesIO(file.getvalue())


def test_data_from_outside_is_blamed_where_it_enters():
    array, file = np.array([1.0, np.inf]), saved_with_nan()
    assert diagnose(lambda: whynan.check(torch.from_numpy(array) * 2)).cause == "bad-input"  # origin
    assert diagnose(lambda: whynan.check(torch.load(file) * 2)).cause == "bad-input"  # origin


def test_a_value_that_goes_through_python_keeps_its_origin():
    def program():
        ratio = torch.ones(()) / 0  # origin
        weight = leaf(0.0, 1.0)
        (weight * -ratio.item()).sum().backward()

    assert diagnose(program).cause == "divide-by-zero"


@pytest.mark.parametrize(
    ("log", "shape"),
    [
        (lambda metric: print(metric.item()), (4, 3)),
        (lambda metric: print(metric.item()), (4,)),
        (lambda metric: metric.item(), (4, 3)),
        (lambda metric: metric.item(), (4,)),
    ],
)
def test_a_logged_nan_is_not_taken_for_bad_data_that_comes_in_later(log, shape):
    array = np.full(shape, np.nan, dtype="float32")

    def program():
        log(torch.zeros(()) / 0)
        batch = torch.from_numpy(array)  # origin
        (leaf(1.0) * batch).sum().backward()

    assert diagnose(program).cause == "bad-input"


def test_a_masked_branch_names_the_line_that_hid_it():
    def program():
        x = leaf(-1.0, 4.0)
        root = x.sqrt()  # origin
        torch.where(x > 0, root, 0).sum().backward()  # hides

    finding = diagnose(program)
    assert (finding.cause, finding.phase) == ("masked-branch", "backward")
    assert related(finding)["hides"].role == "hid-it"


def test_a_value_absorbed_by_arithmetic_keeps_its_cause():
    def program():
        ratio = 1 / leaf(0.0, 1.0)  # origin
        ratio.atan().sum().backward()

    assert diagnose(program).cause == "divide-by-zero"


def test_a_deliberate_infinity_is_blamed_where_it_does_harm():
    def program():
        scores = leaf(1.0, 2.0).masked_fill(torch.tensor([True, True]), -math.inf)  # mask
        scores = scores * 2
        scores.softmax(0).sum().backward()  # origin

    finding = diagnose(program)
    assert (finding.cause, related(finding)["mask"].role) == ("infinite-constant", "wrote-the-mask")


def test_an_overwritten_tensor_names_the_writer_and_the_saver():
    def program():
        y = leaf(1.0, 2.0).exp()  # saves
        y.data.mul_(1)
        y[0] += 1  # origin
        y.sum().backward()

    finding = diagnose(program)
    assert (finding.cause, related(finding)["saves"].role) == ("inplace", "saved-it")


def test_a_change_of_shape_in_place_counts_as_a_write():
    def program():
        y = leaf(1.0, 2.0).exp()
        y.unsqueeze_(0)  # origin
        y.sum().backward()

    assert diagnose(program).cause == "inplace"


def test_a_derivative_of_an_in_place_op_on_a_view_finds_its_line():
    def program():
        x = leaf(0.0, 1.0) * 1
        x[:1].sqrt_()  # origin
        (x + 1).sum().backward()

    assert diagnose(program).cause == "singular-gradient"


def test_a_second_derivative():
    def program():
        x = leaf(0.0, 1.0)
        energy = x**1.5  # origin
        (force,) = torch.autograd.grad(energy.sum(), x, create_graph=True)
        force.sum().backward()

    finding = diagnose(program)
    assert (finding.phase, finding.order) == ("backward", 2)


def test_gradients_that_overflow_only_when_summed():
    def program():
        x = leaf(1e-3, dtype=torch.float16)
        y = x * 1
        (y * 4e4 + y * 4e4).sum().backward()  # origin

    assert "sum of gradients overflowed" in diagnose(program).headline


def test_a_custom_function_is_blamed_on_the_line_of_its_backward():
    class Spike(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return (x > 0).float()

        @staticmethod
        def backward(ctx, gradient):
            return gradient / ctx.saved_tensors[0]  # origin

    assert diagnose(lambda: Spike.apply(leaf(0.0)).sum().backward()).phase == "backward"


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize(("value", "phase"), [(-1.0, "forward"), (0.0, "backward")])
def test_activation_checkpointing(use_reentrant, value, phase):
    def block(x):
        return x.sqrt().sin()  # origin

    def program():
        checkpoint(block, leaf(value, 1.0), use_reentrant=use_reentrant).sum().backward()

    finding = diagnose(program)
    assert (finding.phase, finding.order) == (phase, 1)


@pytest.mark.parametrize(
    "transform",
    [
        torch.func.grad,
        torch.func.jacrev,
        torch.func.jacfwd,
        torch.func.hessian,
        lambda f: torch.func.vmap(torch.func.grad(f)),
    ],
)
def test_function_transforms(transform):
    def function(x):
        return (x * 2).sqrt().sum()  # origin

    diagnose(lambda: whynan.check(transform(function)(torch.tensor([0.0, 1.0]))))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.complex64])
def test_other_dtypes(dtype):
    def program():
        whynan.check(torch.ones(2, dtype=dtype) / torch.tensor([1, 0], dtype=dtype))  # origin

    finding = diagnose(program)
    assert (finding.cause, finding.elements.index) == ("divide-by-zero", (1,))
    assert f"torch.{finding.elements.dtype}" == str(dtype)


def test_a_sparse_gradient():
    def program():
        embedding = nn.Embedding(5, 2, sparse=True)
        (embedding(torch.tensor([1])) * 0).sqrt().sum().backward()  # origin

    assert "embedding.weight" in diagnose(program).symptom.text


def test_autocast_names_the_layer_that_overflowed():
    def program():
        model = nn.Sequential(nn.Identity(), nn.Sequential(nn.Linear(64, 2)))
        nn.init.constant_(model[1][0].weight, 100)
        with torch.autocast("cpu", torch.float16):
            whynan.check(model(torch.full((1, 64), 100.0)))  # origin

    finding = diagnose(program)
    assert (finding.cause, finding.origin.op, finding.origin.module) == ("overflow", "Linear", "1.0")


def test_inference_mode_sees_inside_composite_ops():
    def program():
        with torch.inference_mode():
            whynan.check(torch.corrcoef(torch.ones(2, 3)))  # origin

    assert diagnose(program).cause == "divide-by-zero"


@pytest.fixture
def memory_filled_with_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_memory_that_was_never_written(memory_filled_with_nan):
    def program(written):
        x = torch.empty(4)  # origin
        x.view(2, 2)[:written] = 1
        whynan.check(x * 2)

    assert remarks(lambda: program(2)) == []
    assert diagnose(lambda: program(1)).cause == "uninitialized"


def test_a_model_that_is_dropped_at_once_still_gives_its_path():
    def program():
        nn.Sequential(nn.Identity(), nn.LPPool1d(-1, 1))(leaf(0.0)[None]).sum().backward()  # origin

    assert diagnose(program).origin.module == "1"


def through_a_file(x):
    file = io.BytesIO()
    torch.save(x, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "carry",
    [copy.deepcopy, through_a_file, lambda x: torch.from_numpy(np.hstack([x.numpy(), np.ones((3, 1))]))],
)
def test_a_value_that_is_copied_behind_the_dispatcher_keeps_its_origin(carry):
    diagnose(lambda: whynan.check(carry(torch.eye(3).sub(0.5).log())))  # origin


def test_borrowed_memory_is_blamed_where_it_enters():
    raw = bytearray(np.array([1, np.nan], dtype="float32").tobytes())
    finding = diagnose(lambda: whynan.check(torch.frombuffer(raw, dtype=torch.float32)))  # origin
    assert finding.cause == "bad-input"


def test_a_lone_infinity_in_the_data_is_not_taken_for_a_mask():
    label = np.float32("inf")

    def program():
        target = torch.tensor(label)  # origin
        (leaf(1.0) - target).square().backward()

    assert diagnose(program).cause == "bad-input"


def test_memory_that_a_resize_added(memory_filled_with_nan):
    assert diagnose(lambda: whynan.check(torch.ones(2).resize_(4))).cause == "uninitialized"  # origin


def test_a_weight_that_was_never_written_is_pointed_out_even_if_it_does_no_harm():
    with whynan.trace() as session:
        model = nn.Linear(2, 2)
        model.bias = nn.Parameter(torch.empty(2))
        model(torch.ones(2))
    assert ["the parameter bias was allocated" in note for note in session.notes] == [True]
