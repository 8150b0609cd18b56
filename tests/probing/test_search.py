"""What `probe` finds, and what it says when it finds nothing."""

import sys
from pathlib import Path

import pytest
import torch
from probed_runs import hit, no_hit, rand, report
from torch import nn
from traced_runs import mark

import whynan

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
from latent_cases import FOLDER, fails, read_latent

NEEDS = {
    "a label that comes once": "structural_supervised_contrastive",
    "a matrix that cannot be factorized": "structural_gp_evidence",
    "a pole that must be hit exactly": "search_inverse_warp",
    "a double root in a narrow valley": "search_lpc_envelope",
    "an exponential tail": "search_palette_likelihood",
    "the other side of an if": "search_docking_branch",
    "in-place ops": "search_planar_flow_inplace",
    "one label among many": "search_filter_glass",
    "all elements at once": "search_importance_weights",
    "a root among integers": "search_timer_wraparound",
    "a gradient that overflows float16": "search_half_bistable_memory",
}


@pytest.mark.parametrize("need", NEEDS)
def test_a_latent_fault_of_the_benchmark_is_found_on_its_line(need):
    case = read_latent(FOLDER / f"{NEEDS[need]}.py")
    torch.manual_seed(0)
    example = case.example()
    error = hit(case.fragile, example, case.RANGES)
    assert error.finding.origin.line in case.origins
    assert fails(case.fragile, error.inputs)
    assert not fails(case.sound, error.inputs)
    for found, given, limits in zip(error.inputs, example, case.RANGES, strict=True):
        assert (found.shape, found.dtype, found.requires_grad) == (
            given.shape,
            given.dtype,
            given.requires_grad,
        )
        assert ((limits[0] <= found) & (found <= limits[1])).all() if limits else torch.equal(found, given)


def test_each_independent_origin_has_a_finding_and_an_input_of_its_own():
    def loss(rate, spread):
        first = rate.log()  # log
        return first + spread.sqrt()  # sqrt

    error = hit(loss, (rand(3), rand(3)), [(0, 1), (0, 1)])
    assert [mark(each.origin) for each in error.findings] == ["log", "sqrt"]
    assert [each.failing_input.text.split()[0] for each in error.findings] == ["`rate[0]`", "`spread[0]`"]
    assert error.inputs[0][0] == 0 and error.inputs[1].all()


def test_a_fault_that_data_can_reach_comes_before_one_that_needs_a_vanishing_value():
    def loss(x, y):
        safe = torch.where(x == 0, 1, x)
        first = 1e3 / safe  # vanishing
        return first + (y.square().sum() - 0.3137).abs().log()  # ordinary

    error = hit(loss, (rand(2, grad=False), rand(3, grad=False)), [(0, 1), (0, 1)])
    assert [mark(each.origin) for each in error.findings] == ["ordinary", "vanishing"]


def test_a_parameters_gradient_counts():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(3))

        def forward(self, x):
            return (self.gain * x).sqrt()  # origin

    model = Scaled()
    for function in model, lambda x: model(x):
        error = hit(function, rand(3, grad=False), [(0, 1)])
        assert (mark(error.finding.origin), error.finding.phase) == ("origin", "backward")
        assert "gain" in error.finding.symptom.text


def test_a_gradient_that_nobody_asked_for_is_not_checked():
    result = no_hit(torch.sqrt, rand(3, grad=False), [(0, 1)])
    assert "No gradient was checked" in report(result)
    assert "sqrt: its operand reached or passed 0, with no harm" in report(result)
    assert hit(torch.sqrt, rand(3), [(0, 1)]).finding.origin.op == "sqrt"


def test_a_function_that_goes_through_numpy_is_still_searched():
    error = hit(lambda x: torch.from_numpy(x.numpy() * 2).log(), rand(3, grad=False), [(0, 1)])
    assert error.finding.origin.op == "log"


def test_tensors_inside_containers_are_searched_and_named():
    def loss(batch, power):
        return {"total": (batch["sizes"][1] ** power).sum(), "count": len(batch)}

    error = hit(loss, ({"sizes": [rand(2), rand(3)], "name": "a"}, 0.5), [(0, 1), None])
    assert error.finding.failing_input.text.startswith("`batch['sizes'][1][0]` is 0")
    assert (error.inputs[0]["name"], error.inputs[1]) == ("a", 0.5)


def test_complex_inputs_are_searched():
    example = torch.tensor([0.5 + 0.25j, 0.25 + 0.5j], requires_grad=True)
    error = hit(lambda z: (z - (0.31 + 0.17j)).abs().log(), example, [(-1, 1)])
    assert (error.inputs[0] == 0.31 + 0.17j).any()


def test_a_nan_that_makes_torch_raise_is_a_finding():
    def likelihood(x):
        mean = x / x.sum()  # origin
        return torch.distributions.Normal(mean, 1).log_prob(torch.zeros(3))

    error = hit(likelihood, rand(3), [(0, 1)])
    assert mark(error.finding.origin) == "origin"
    with pytest.raises(ValueError, match="loc"):
        likelihood(*error.inputs)


@pytest.mark.parametrize("tests_first", [True, False])
def test_a_functions_own_refusal_is_no_finding(tests_first):
    def guarded(x):
        if tests_first and (x <= 1e-6).any():
            raise ValueError("x must be positive")
        y = x.log()
        if not y.isfinite().all():
            raise ValueError("x must be positive")
        return y

    result = no_hit(guarded, rand(3, grad=False), [(-1, 1)])
    assert 0 < result.refused < result.calls
    assert 'raised ValueError, which is no finding: "x must be positive"' in report(result)


def test_an_input_that_torch_refuses_is_no_finding():
    result = no_hit(lambda labels: nn.functional.one_hot(labels, 3).float(), torch.tensor([0, 1]), [(0, 5)])
    assert result.refused


def test_a_failure_that_a_plain_call_does_not_repeat_is_not_reported():
    calls = []

    def flaky(x):
        calls.append(x)
        return x * (torch.nan if len(calls) == 8 else 1)

    assert "1 call failed, but did not when made again plainly" in report(no_hit(flaky, rand(3), [(0, 1)]))


def test_the_result_says_what_was_tried_and_how_near_each_op_came():
    def loss(p, weight):
        return weight * p.clamp(min=0.001).log()  # origin

    result = no_hit(loss, (rand(3), rand(3)), [(0, 1), None])
    (nearest,) = result.nearest
    assert (nearest.op, mark(nearest.place), nearest.distance) == ("log", "origin", pytest.approx(0.001))
    assert result and result.calls > 20
    for words in ("That is no proof", "`p` from 0 to 1", "Not searched: `weight`", "came within 0.001 of 0"):
        assert words in report(result)


def test_without_ranges_each_input_keeps_to_its_span_and_the_report_says_so():
    sentence = "No ranges were given, so each input kept to the span of its example: `x` from "
    assert f"{sentence}0.5 to 2" in report(no_hit(lambda x: x.log(), torch.tensor([0.5, 2])))
    assert f"{sentence}-1 to 2" in report(hit(lambda x: 1 / x, torch.tensor([-1.0, 2])))


def test_a_bound_that_would_round_to_0_still_excludes_it():
    assert no_hit(torch.log, rand(3, grad=False, dtype=torch.float16), [(1e-9, 1)]).calls > 20


def test_a_harmless_mask_is_no_finding():
    def attention(scores):
        return scores.masked_fill(torch.ones(3, 3).triu(1).bool(), -torch.inf).softmax(-1)

    assert no_hit(attention, rand(3, 3), [(-20, 20)]).calls > 20


def test_a_deliberate_value_that_is_returned_is_blamed_on_the_line_that_wrote_it():
    def score(x):
        return x.masked_fill(x == 0, torch.nan)  # origin

    finding = hit(score, rand(3), [(0, 1)]).finding
    assert (mark(finding.origin), finding.headline) == (
        "origin",
        "a deliberate NaN was written, and is still there",
    )


def test_a_point_near_the_origin_is_not_said_to_be_on_it():
    with pytest.raises(whynan.NonFiniteError) as caught:
        whynan.probe(
            torch.atan2, (torch.tensor([7e-21], requires_grad=True), torch.zeros(1)), ranges=[None, None]
        )
    assert "exactly 0" not in caught.value.finding.headline


def test_a_seed_repeats_the_search():
    def pole(x):
        return 1 / (x.prod() - 0.0137)

    first, again, other = (hit(pole, rand(3), [(0.1, 1)], seed=seed) for seed in (1, 1, 2))
    assert str(first) == str(again)
    assert torch.equal(first.inputs[0], again.inputs[0])
    assert fails(pole, other.inputs)


def test_a_call_that_never_ends_is_cut_off():
    def double_until_large(x):
        while x.abs().max() < 1:
            x = x * 2
        return x

    result = no_hit(double_until_large, rand(3), [(0, 1)], seconds=4)
    assert "It may never end. `x` is all 0." in report(result) and "The search was cut short" in report(
        result
    )


@pytest.mark.parametrize("wrap", [lambda y: (1, y.item()), lambda y: {"loss": y.item()}, lambda y: y.numpy()])
def test_numbers_in_the_output_are_checked(wrap):
    assert hit(lambda x: wrap(x.log().sum()), rand(3, grad=False), [(0, 1)]).finding.origin.op == "log"


def test_an_assert_that_a_nan_trips_is_a_finding():
    def shares(x):
        assert x.max() < 0.9
        y = x / x.sum()  # origin
        assert y.isfinite().all()
        return y

    assert mark(hit(shares, rand(3), [(0, 1)]).finding.origin) == "origin"


def test_a_tensor_that_is_given_twice_and_not_searched_stays_one():
    x = rand(3)
    assert no_hit(lambda a, b: a if a is b else a / 0, (x, x), [None, None]).calls == 1
