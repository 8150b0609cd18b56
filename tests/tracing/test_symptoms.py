"""Which bad values stop a run, which are only reported, and which are left alone."""

import io
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from traced_runs import assert_unchanged, diagnose, failure, leaf, mark, remarks

import whynan


def nan_in_the_middle():
    return leaf(0.5, -1.0, 0.25).sqrt()  # origin


def refuse_negatives(x):
    if not (x >= 0).all():
        raise ValueError("bad boxes")


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(4, 3)).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("kind", "use"),
    [
        ("loss", lambda x: x.sum().backward()),
        ("loss", lambda x: torch.autograd.grad(x.sum(), x)),
        ("gradient", lambda x: x[0].backward()),
        ("check", lambda x: whynan.check({"outputs": [x]})),
        ("exception", lambda x: torch.multinomial(x, 1)),
        ("exception", lambda x: F.binary_cross_entropy(x, torch.ones(3))),
        ("exception", lambda x: torch.distributions.Normal(x, 1.0, validate_args=True)),
        ("exception", lambda x: torch.linalg.cholesky(x.diag())),
        ("exception", lambda x: torch.linalg.svd(x.diag())),
        ("exception", refuse_negatives),
        ("exception", lambda x: torch.ones(3)[x.long()]),
        ("exception", lambda x: int(x.sum().item())),
    ],
)
def test_a_symptom_stops_the_run(kind, use):
    finding = diagnose(lambda: use(nan_in_the_middle()))
    assert finding.symptom.kind == kind


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize(
    ("kind", "use"),
    [
        ("escape", lambda x: x[1].item()),
        ("escape", lambda x: f"{x.sum():.3f}"),
        ("escape", lambda x: x.tolist()),
        ("escape", lambda x: x.detach().numpy()),
        ("escape", print),
        ("escape", lambda x: torch.save(x, io.BytesIO())),
        ("decision", lambda x: x.argmax()),
        ("decision", lambda x: x.topk(2)),
        ("decision", lambda x: x.long()),
        ("decision", lambda x: x.max(0).indices == 1),
        ("test", lambda x: bool(x.isnan().any())),
        ("test", lambda x: not x.sum().isfinite()),
    ],
)
def test_a_value_that_the_program_may_be_handling_is_reported_once(kind, use, capsys):
    (finding,) = remarks(lambda: [use(nan_in_the_middle()) for _ in range(3)])
    assert (finding.symptom.kind, mark(finding.origin)) == (kind, "origin")
    assert capsys.readouterr().err.count("outside its domain") == 1


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x[0].item(),
        lambda x: x.isnan().sum().item(),
        lambda x: x[~x.isnan()].tolist(),
        lambda x: x.nan_to_num().argmax(),
        lambda x: (x.nanmean().item(), x.tolist()),
    ],
)
def test_masks_counts_and_clean_elements_are_no_symptom(use):
    assert remarks(lambda: use(nan_in_the_middle())) == []


def test_the_gradient_that_grad_returns_is_checked():
    def program():
        x = leaf(0.0, 1.0)
        torch.autograd.grad(x.sqrt().sum(), x)  # origin

    assert "gradient of x is inf in 1 of 2" in diagnose(program).symptom.text


def test_a_value_computed_into_a_buffer_stops_the_run():
    def program():
        nn.BatchNorm1d(2)(torch.zeros(3, 2).log())  # origin

    assert diagnose(program).symptom.kind == "buffer"


def test_a_value_written_into_a_parameter_by_hand_stops_the_run():
    def program():
        model = nn.Linear(3, 1)
        model(torch.ones(3))
        model.weight.data.div_(torch.zeros(3))  # origin
        model(torch.ones(3))

    assert diagnose(program).symptom.text.startswith("the parameter model.weight is")


def test_optimizer_state_that_overflows_stops_the_run_though_the_weights_are_finite():
    def program():
        weight = leaf(1.0)
        optimizer = torch.optim.Adam([weight])
        (weight * 1e30).sum().backward()
        optimizer.step()  # origin

    finding = diagnose(program)
    assert (finding.cause, finding.phase) == ("overflow", "optimizer")
    assert "exp_avg_sq" in finding.symptom.text


def test_an_optimizer_hook_is_traced():
    def program():
        model = nn.Linear(3, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        optimizer.register_step_post_hook(lambda *_: model.bias.data.sub_(9).sqrt_())  # origin
        train(model, optimizer, 2)

    assert diagnose(program).cause == "domain"


def test_the_step_counts_finished_optimizer_steps_once_each():
    class Subclass(torch.optim.SGD):
        def step(self):
            super().step()

    def program():
        model = nn.Linear(3, 1)
        torch.optim.SGD(model.parameters())  # hooks the base class's step as well
        train(model, Subclass(model.parameters(), 0.1), 3)
        whynan.check(nan_in_the_middle())

    assert diagnose(program).step == 3


def test_an_unrelated_exception_is_left_as_it_is():
    with pytest.raises(RuntimeError, match="size") as caught, whynan.trace() as session:
        nan_in_the_middle() + torch.ones(2)
    assert type(caught.value) is RuntimeError
    assert session.findings == []


def test_an_infinity_cast_to_an_integer_matters_only_as_an_index():
    def buckets():
        return torch.arange(3.0).log().long()  # origin

    assert remarks(lambda: torch.ones(3)[buckets().clamp(0, 2)]) == []
    assert diagnose(lambda: torch.ones(3)[buckets()]).cause == "divide-by-zero"


def test_the_exception_that_a_value_provoked_is_the_cause_of_the_error():
    error = failure(lambda: torch.distributions.Normal(nan_in_the_middle(), 1.0, validate_args=True))
    assert isinstance(error.__cause__, ValueError)


def test_check_works_untraced_and_blames_no_line():
    whynan.check(torch.ones(2), [torch.ones(1)])
    with pytest.raises(whynan.NonFiniteError) as caught:
        whynan.check(torch.tensor(math.inf))
    assert caught.value.finding.origin is None
    with pytest.raises(TypeError, match="takes tensors"):
        whynan.check(1.0)


def attention():
    scores = torch.randn(4, 4, requires_grad=True)
    masked = scores.masked_fill(torch.ones(4, 4).triu(1).bool(), -math.inf)
    print(masked, masked.min().item())
    masked.softmax(-1)[:, 0].sum().backward()
    return scores.grad


def logarithm_of_a_mask():
    mask = torch.ones(3, 3).tril().log()
    torch.save(mask, io.BytesIO())
    return mask.softmax(-1)


def masked_degree():
    weight, degree = leaf(1.0, 2.0), torch.tensor([0.0, 4.0])
    factor = degree.pow(-0.5)
    factor[factor.isinf()] = 0
    (factor * weight).sum().backward()
    return weight.grad


def gradient_that_reaches_no_leaf():
    weight, other = leaf(1.0, 2.0), leaf(0.0, 1.0)
    (weight * other.sqrt()).sum().backward(inputs=[weight])
    return weight.grad


def missing_data():
    table = torch.from_numpy(np.array([[1.0, np.nan], [2.0, 3.0]]))
    table = (table - table.nanmean(0)) / 2
    print(table.T.flatten().tolist(), bool(table.isnan().any()))
    return torch.where(table.isnan(), 0, table)


def formulas_that_mask_their_own_intermediates():
    x = leaf(0.0, 0.0)
    (x.norm() + x**2 + x.std() + torch.zeros(2) ** (x + 1)).sum().backward()
    return x.grad


@pytest.mark.parametrize(
    "program",
    [
        attention,
        logarithm_of_a_mask,
        masked_degree,
        gradient_that_reaches_no_leaf,
        missing_data,
        formulas_that_mask_their_own_intermediates,
    ],
)
def test_harmless_values_raise_no_alarm(program):
    assert_unchanged(program)


def scaled_training(spoil, steps, fused=False):
    model = nn.Linear(3, 1)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, backoff_factor=0.125)
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = spoil(model(torch.randn(4, 3))).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return model.weight, scaler.get_scale()


@pytest.mark.parametrize("fused", [False, True])
def test_overflows_that_a_grad_scaler_absorbs_are_harmless(fused):
    assert scaled_training(lambda x: x, 6, fused)[1] < 2**20
    assert_unchanged(lambda: scaled_training(lambda x: x, 6, fused))


def test_a_collapsing_scale_stops_the_run_at_the_true_origin():
    def spoil(x):
        return (x * 0).sqrt()  # origin

    finding = diagnose(lambda: scaled_training(spoil, 30))
    assert (finding.cause, finding.symptom.kind) == ("singular-gradient", "scale")
