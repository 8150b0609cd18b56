"""Each row of the op table agrees with real torch."""

import math

import pytest
import torch
from traced_runs import failure, leaf

import whynan
from whynan.ops.spec import OpSpec
from whynan.ops.table import BY_NAME, add_row, spec_for

ROWS = list(dict.fromkeys(BY_NAME.values()))
HALF = torch.tensor([0.5])
# How to call the ops that take more than their critical argument.
CALLS = {
    "div": lambda x: HALF / x,
    "floor_divide": lambda x: HALF // x,
    "remainder": lambda x: HALF % x,
    "fmod": lambda x: HALF.fmod(x),
    "addcdiv": lambda x: HALF.addcdiv(HALF, x),
    "pow": lambda x: x**0.3,
    "xlogy": lambda x: torch.xlogy(HALF, x),
    "xlog1py": lambda x: torch.special.xlog1py(HALF, x),
    "polygamma": lambda x: torch.polygamma(2, x),
}


def function_of(spec):
    return CALLS.get(spec.name) or getattr(torch, spec.name, None) or getattr(torch.special, spec.name)


def rows_with(*fields):
    rows = [spec for spec in ROWS if any(getattr(spec, field) for field in fields)]
    return pytest.mark.parametrize("spec", rows, ids=lambda spec: spec.name)


def finite_ends(spec):
    """Each finite end of the domain, with the direction that leads inside."""
    ends = zip(spec.domain, (1, -1), strict=True) if spec.domain else ()
    return [(float(end), inward) for end, inward in ends if math.isfinite(end)]


def cause_at(spec, x):
    return failure(lambda: whynan.check(function_of(spec)(torch.tensor([float(x)])))).finding.cause


@rows_with("domain")
def test_a_domain_ends_where_torch_stops_giving_numbers(spec):
    for end, inward in finite_ends(spec):
        assert function_of(spec)(torch.tensor([end + inward * 1e-3])).isfinite()
        assert cause_at(spec, end - inward * 1e-3) == "domain"
    assert spec.safe_form


@rows_with("domain")
def test_an_end_of_a_domain_is_listed_exactly_if_torch_fails_there(spec):
    for end, _ in finite_ends(spec):
        x = leaf(end)
        result = function_of(spec)(x)
        assert (end in spec.poles) == (not result.isfinite())
        singular = False
        if result.isfinite() and result.requires_grad:  # Torch has no derivative for some special functions.
            result.backward()
            singular = not x.grad.isfinite()
        assert (end in spec.singular_at) == singular


@rows_with("poles")
def test_a_pole_fails_and_is_diagnosed(spec):
    for pole in (*spec.poles, -3) if spec.poles_at_negative_integers else spec.poles:
        assert function_of(spec)(torch.tensor([pole - 0.25, pole + 0.25])).isfinite().any()
        assert cause_at(spec, pole) == "divide-by-zero"


@rows_with("singular_at")
def test_a_singular_point_fails_in_the_backward_pass_and_is_diagnosed(spec):
    for point in spec.singular_at:
        finding = failure(lambda point=point: function_of(spec)(leaf(point)).backward()).finding
        assert finding.cause == "singular-gradient"
        assert finding.headline.endswith(f"at exactly {point}")


@rows_with("derivative")
def test_a_derivative_in_words_is_the_one_that_autograd_computes(spec):
    at = 0.7 if not spec.domain or spec.domain.excess(0.7) < 0 else 1.7
    x = leaf(at)
    function_of(spec)(x).backward()
    expression = spec.derivative.replace("2 sqrt", "2 * sqrt").replace("x log", "x * log")
    assert eval(expression, {**vars(math), "x": at, "a": 0.5}) == pytest.approx(x.grad.item(), rel=1e-5)


def test_every_name_is_one_that_torch_has():
    owners = [torch, torch.Tensor, torch.special, torch.linalg, torch.ops.aten]
    owners += [torch.nn.functional, torch.nn.utils, torch.optim.SGD]
    # Recent kernels, which not every supported release need have.
    names = {name for name in BY_NAME if not name.endswith("*")} - {"_fused_rms_norm", "miopen_ctc_loss"}
    assert [n for n in names if not any(hasattr(o, n) or hasattr(o, f"{n}_") for o in owners)] == []


def test_any_name_of_an_op_finds_its_row():
    assert spec_for("special_ndtri") is spec_for("ndtri")
    assert spec_for("true_divide") is spec_for("div")
    assert spec_for("_scaled_dot_product_cudnn_attention") is spec_for("scaled_dot_product_attention")
    assert not spec_for("_scaled_dot_product_cudnn_attention_backward").returns_workspace
    assert (spec_for("special_airy_ai").label, spec_for("special_airy_ai").domain) == ("airy_ai", None)


def test_a_name_cannot_have_two_rows():
    with pytest.raises(ValueError, match="arccos already has a row"):
        add_row(OpSpec("arccos"))


def test_another_library_s_op_does_not_get_the_row_of_aten_s():
    @torch.library.custom_op("whynan_tests::log", mutates_args=())
    def log(x: torch.Tensor) -> torch.Tensor:
        return x * math.nan

    assert failure(lambda: whynan.check(log(torch.zeros(1)))).finding.cause is None
