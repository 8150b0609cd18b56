"""The cause, and its explanation, for each kind of op. Each fault is paired with a clean input."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from traced_runs import diagnose, failure, leaf, related, remarks

import whynan

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
T = torch.tensor


def ctc(frames):
    return F.ctc_loss(torch.randn(6, 1, 4).log_softmax(2), T([[1, 1, 2]]), (int(frames),), (3,))


def summed_loss_over_its_count(target):
    return F.cross_entropy(torch.ones(1, 2), T([target]), reduction="sum") / (T([target]) >= 0).sum()


def batch_norm(variance):
    return F.batch_norm(torch.ones(2, 2), torch.zeros(2), T([1.0, variance]))


# An expression of x, a clean x, a failing x, the cause, and words that the report must have.
VALUES = [
    (lambda x: T(x).log(), 1.0, -1.0, "domain", "only where x is above 0"),
    (lambda x: T(x).log(), 1.0, 0.0, "divide-by-zero", "pole at 0"),
    (lambda x: T(x).acos(), 1.0, 1.0000001, "domain", "1.0000001"),
    (lambda x: T(x).atanh(), 0.5, 1.0, "divide-by-zero", "pole at 1"),
    (lambda x: T(x).lgamma(), 0.5, -2.0, "divide-by-zero", "exactly -2"),
    (lambda x: T(x) ** 0.5, 2.0, -2.0, "domain", "no real fractional power"),
    (lambda x: T(x).pow_(-0.5), 2.0, 0.0, "divide-by-zero", "raised 0 to -0.5"),
    (lambda x: T(x) / x, 2.0, 0.0, "divide-by-zero", "0 / 0"),
    (lambda x: T(1.0) % x, 2.0, 0.0, "divide-by-zero", "is exactly 0, so the result has no value"),
    (lambda x: T(x).exp(), 88.0, 89.0, "overflow", "above 88.72"),
    (lambda x: T(x).half(), 6e4, 7e4, "overflow", "float16 ends at 65504"),
    (lambda x: torch.full((9,), x).half().sum(), 1e3, 1e4, "overflow", "true magnitude is 90000"),
    (lambda x: torch.special.i0(T(x)), 10.0, 200.0, "overflow", "i0 overflowed float32"),
    (lambda x: torch.ones(x).mean(), 1, 0, "empty-reduction", "shape [0]"),
    (lambda x: torch.rand(x).var(), 2, 1, "empty-reduction", "n is 1"),
    (lambda x: F.cross_entropy(torch.ones(1, 2), T([x])), 1, -100, "empty-reduction", "ignore_index"),
    (lambda x: T([x, math.nan]).nanmean(), 1.0, math.nan, "empty-reduction", "Every element of the group"),
    (lambda x: torch.ones(x).sum() / x, 1, 0, "empty-reduction", "sum was taken over no elements"),
    (summed_loss_over_its_count, 1, -100, "empty-reduction", "targets equal ignore_index (-100)"),
    (
        lambda x: T(-math.inf).clamp(min=x).sin(),
        0.0,
        -math.inf,
        "infinite-constant",
        "sin(-inf) has no value",
    ),
    (ctc, 4, 3, "infeasible", "has 3 frames, but its target needs 3, and 1 more"),
    (lambda x: F.layer_norm(torch.ones(3), [3], eps=x), 1e-5, 0.0, "divide-by-zero", "eps is 0"),
    (lambda x: F.layer_norm(T([x, -x, 0.0]), [3]), 1e9, 3e38, "overflow", "variance inside"),
    (batch_norm, 1.0, -1.0, "domain", "element 1 is -1"),
    (lambda x: torch.logdet(T([[x]])), 1.0, -1.0, "domain", "negative determinant"),
    (lambda x: torch.slogdet(T([[x]]))[1], 1.0, 0.0, "divide-by-zero", "singular matrix"),
    (lambda x: T([-math.inf, 1.0]).mul(x).exp(), 1.0, 0.0, "infinite-constant", "-inf * 0"),
]


@pytest.mark.parametrize(("expression", "clean", "failing", "cause", "words"), VALUES)
def test_a_value(expression, clean, failing, cause, words):
    assert remarks(lambda: whynan.check(expression(clean))) == []
    finding = failure(lambda: whynan.check(expression(failing))).finding
    assert finding.cause == cause
    assert words in " ".join(str(finding).split())


DERIVATIVES = [
    (torch.sqrt, 1.0, 0.0, "singular-gradient", "1 / (2 sqrt(x))"),
    (torch.asin, 0.5, -1.0, "singular-gradient", "at exactly -1"),
    (lambda x: x**0.3, 1.0, 0.0, "singular-gradient", "when p < 1"),
    (lambda x: T(-2.0) ** (x * 0 + 2) if x < 0 else x, 1.0, -1.0, "singular-gradient", "NaN for x < 0"),
    (torch.reciprocal, 1.0, 1e-30, "overflow", "-1 / x ** 2"),
    (
        lambda x: torch.linalg.eigh(torch.cat([T([2.0]), x]).diag())[1],
        1.0,
        2.0,
        "singular-gradient",
        "both 2",
    ),
    (lambda x: torch.linalg.svd(torch.cat([T([3.0]), x]).diag())[0], 1.0, 3.0, "singular-gradient", "both 3"),
]


@pytest.mark.parametrize(("function", "clean", "failing", "cause", "words"), DERIVATIVES)
def test_a_derivative(function, clean, failing, cause, words):
    assert remarks(lambda: function(leaf(clean)).sum().backward()) == []
    finding = failure(lambda: function(leaf(failing)).sum().backward()).finding
    assert (finding.cause, finding.phase) == (cause, "backward")
    assert words in " ".join(str(finding).split())


def test_the_report_has_the_span_the_elements_and_the_users_names():
    def program():
        total, count = T([[1.0, 2.0], [3.0, 4.0]]), T([[1.0, 1.0], [0.0, 0.0]])
        whynan.check(1 + total / count)  # origin

    finding = diagnose(program)
    origin, elements = finding.origin, finding.elements
    assert origin.source[origin.column : origin.end_column] == "total / count"
    assert (elements.count, elements.index, elements.result) == (2, (1, 0), "inf")
    assert [(operand.name, operand.value) for operand in elements.operands] == [
        ("total", "3"),
        ("count", "0"),
    ]


def test_attention_names_the_dead_row_and_the_boolean_mask():
    def program():
        x, padding = torch.randn(2, 3, 8), torch.zeros(2, 3, dtype=torch.bool)
        padding[1] = True  # mask
        whynan.check(nn.MultiheadAttention(8, 1, batch_first=True)(x, x, x, padding)[0])  # origin

    finding = diagnose(program)
    assert "Row [1, 0]" in finding.explanation
    assert related(finding)["mask"].role == "wrote-the-mask"


def test_the_encoder_fast_path_names_the_dead_row():
    def program():
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
        padding = T([[False, False], [True, True]])
        with torch.no_grad():
            whynan.check(layer(torch.randn(2, 2, 8), src_key_padding_mask=padding))  # origin

    finding = diagnose(program)
    assert (finding.cause, "Row [1" in finding.explanation) == ("infinite-constant", True)


def test_fused_attention_that_overflows():
    def program():
        x = torch.full((1, 1, 2, 8), 1e20)
        whynan.check(F.scaled_dot_product_attention(x, x, x))  # origin

    finding = diagnose(program)
    assert (finding.cause, finding.origin.op) == ("overflow", "scaled_dot_product_attention")


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_an_optimizer_names_the_parameter(options):
    def program():
        model = nn.Linear(2, 1)
        optimizer = torch.optim.Adam(model.parameters(), eps=0, **options)
        model.weight.grad, model.bias.grad = torch.ones(1, 2), torch.zeros(1)
        optimizer.step()  # origin

    finding = diagnose(program)
    assert (finding.cause, finding.phase) == ("divide-by-zero", "optimizer")
    assert "model.bias" in finding.symptom.text


def test_a_learning_rate_that_is_nan():
    def program():
        weight = leaf(1.0)
        optimizer = torch.optim.SGD([weight])
        optimizer.param_groups[0]["lr"], weight.grad = math.nan, torch.ones(1)
        optimizer.step()  # origin

    assert diagnose(program).headline == "SGD made NaN from its learning rate"


def test_an_op_without_a_rule_gets_its_line_and_no_invented_cause():
    def program():
        whynan.check(torch.special.bessel_y0(T(-1.0)))  # origin

    finding = diagnose(program)
    assert finding.cause is None
    assert "no rule" in finding.explanation


def test_an_overflow_is_of_the_operands_dtype_and_not_that_of_a_wider_out():
    def program():
        half = torch.tensor([4e4], dtype=torch.float16)
        whynan.check(torch.add(half, half, out=torch.zeros(1, dtype=torch.float64)))  # origin

    assert diagnose(program).headline == "a sum overflowed float16"


def test_an_infinite_constant_inside_torch_is_not_put_down_to_the_program():
    def program():
        everywhere, part = (
            torch.distributions.ContinuousBernoulli(T([0.3])),
            torch.distributions.Uniform(0, 0.5),
        )
        whynan.check(torch.distributions.kl_divergence(everywhere, part))  # origin

    assert "a constant inside torch" in diagnose(program).explanation


def test_a_cast_into_float8_can_overflow():
    def program():
        narrow = T([1e6]).to(torch.float8_e5m2)  # origin
        whynan.check(narrow.float())

    assert diagnose(program).headline == "a cast overflowed float8_e5m2"


def test_an_overflow_of_many_ordinary_operands_is_not_put_down_to_their_size():
    def program():
        whynan.check(torch.full((200,), 2.0).prod())  # origin

    assert "No operand is large" in diagnose(program).fix.text
