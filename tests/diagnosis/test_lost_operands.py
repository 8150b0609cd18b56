"""Without the operands' values, a report gives the cause if the result proves it, and otherwise none."""

import math

import pytest
import torch
from torch.nn import functional as F
from traced_runs import failure, leaf

import whynan
from whynan.graph.evidence import Evidence

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
T = torch.tensor

PROGRAMS = [
    (lambda: T([0.0]).log(), "divide-by-zero", "given exactly 0"),
    (lambda: T([-1.0]).log(), "domain", "given a value outside its domain"),
    (lambda: T([1.0]).atanh(), "divide-by-zero", "given exactly 1"),
    (lambda: T([-1.0]).atanh(), "divide-by-zero", "given exactly -1"),
    (lambda: T([0.0]) / T([0.0]), "divide-by-zero", "0 / 0"),
    (lambda: T([1.0]) / 0, "divide-by-zero", "0 as its denominator"),
    (lambda: T([1.0]) / T([0.0]), None, "is exactly 0, or the result overflowed"),
    (lambda: T([1e30]) / T([1e-30]), None, "is exactly 0, or the result overflowed"),
    (lambda: T([1e30]) / 1e-30, "overflow", "passed the end of float32"),
    (lambda: T([1e-44]).reciprocal(), None, "or the result overflowed"),
    (lambda: T([0.0]) ** -0.5, "divide-by-zero", "raised 0 to -0.5"),
    (lambda: T([1e-30]) ** -2, None, "or the result overflowed"),
    (lambda: T([-1.0]) ** 0.5, "domain", "raised a negative number"),
    (lambda: T([1e30]) ** 2, "overflow", "passed the end of float32"),
    (lambda: T([3e38]).lgamma(), None, "cannot say why"),
    (lambda: T([[1e30]]) @ T([[1e30]]), "overflow", "passed the end of float32"),
    (lambda: torch.special.bessel_y0(T([-1.0])), None, "cannot say why"),
    (lambda: torch.ones(0).mean(), "empty-reduction", "shape [0]"),
    (lambda: torch.ones(1).var(), "empty-reduction", "n is 1"),
    (
        lambda: F.cross_entropy(torch.ones(1, 2), T([-100])),
        "empty-reduction",
        "All targets equal ignore_index",
    ),
    (lambda: F.ctc_loss(torch.zeros(1, 1, 3), T([[1, 2]]), (1,), (2,)), "infeasible", "cannot align"),
    (lambda: F.layer_norm(T([3e38, -3e38, 0.0]), [3]), "overflow", "only overflow"),
    (lambda: F.layer_norm(torch.ones(3), [3], eps=0), None, "cannot say why"),
    (lambda: torch.slogdet(T([[0.0]]))[1], "divide-by-zero", "singular matrix"),
    (lambda: (leaf(0.0).sqrt() * 0).backward(), "singular-gradient", "infinite at 0"),
    (lambda: leaf(0.0).sqrt().backward(), None, "It does not exist here, or it overflowed"),
    (lambda: leaf(1.0).acos().backward(), "singular-gradient", "infinite at -1 and 1"),
    (lambda: (leaf(1e-30) * 1e30 * 1e30).backward(), "overflow", "the derivative of a product overflowed"),
]


@pytest.mark.parametrize(("program", "cause", "words"), PROGRAMS)
def test_what_is_said_without_operands(program, cause, words, monkeypatch):
    monkeypatch.setattr(Evidence, "intact", lambda *_: None)
    finding = failure(lambda: whynan.check(program())).finding
    assert finding.cause == cause
    assert words in f"{finding.headline} {finding.explanation}"
    assert "reach" not in finding.explanation


def test_a_lost_factor_of_zero_is_not_called_an_underflow():
    def program():
        weights = torch.ones(2)
        weights.zero_().mul_(T([0.5, math.pi]))
        whynan.check(1 / weights)

    assert "underflow" not in [related.mechanism for related in failure(program).finding.related]
