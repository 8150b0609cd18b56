"""The tracer only captures: a healthy run is never diagnosed, and evicted evidence still tells the cause."""

import ast
import sys

import numpy as np
import pytest
import torch
from traced_runs import diagnose, leaf

import whynan


def harmless_values():
    """Each line makes a bad value that matters to nobody."""
    x = leaf(0.0, 1.0, 4.0)
    x.detach().log().clamp(min=-5).sum()
    torch.from_numpy(np.array([np.nan, 1.0])).nan_to_num().sum()
    torch.where(x > 0, x.detach(), torch.nan).nansum()
    (x - 1).relu().sqrt().sum().backward()
    torch.full((64, 64), 100.0).exp().reciprocal().sum()


def scaled_overflow():
    weight, scaler = torch.ones(4, requires_grad=True), torch.amp.GradScaler("cpu", init_scale=2.0**20)
    optimizer = torch.optim.SGD([weight])
    scaler.scale((weight.half() * 8).float().sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**19


@pytest.mark.parametrize("budget", [0, 20_000, 128 << 20])
def test_a_healthy_run_parses_no_source_and_calls_no_diagnosis(budget):
    called = set()

    def note(frame, event, _):
        module = frame.f_globals.get("__name__", "")
        if frame.f_code is ast.parse.__code__ or module.startswith(("whynan.diagnosis", "whynan.repair")):
            called.add(f"{module}.{frame.f_code.co_name}")

    scaled_overflow()  # Let torch import whatever it imports late.
    with whynan.trace(evidence_budget=budget) as session:
        sys.setprofile(note)
        try:
            for _ in range(5):
                harmless_values()
                scaled_overflow()
        finally:
            sys.setprofile(None)
    assert (session.findings, called) == ([], set())


def crowd_out():
    """Make enough other origins, all harmless and all still alive, to evict any earlier evidence."""
    x = torch.zeros(1000)
    return [x.log(), x.log2(), x.log10(), x.rsqrt(), x.reciprocal(), 1 / x, (x - 1).sqrt(), (x - 2).acos()]


def test_an_evicted_pointwise_origin_keeps_its_cause_and_its_values():
    def program():
        x = torch.ones(10, 100)
        x[3, 7] = -2
        root = x.sqrt()  # origin
        others = crowd_out()
        whynan.check(root)
        return others

    whole, evicted = diagnose(program), diagnose(program, evidence_budget=40_000)
    assert (evicted.headline, evicted.cause, evicted.elements) == (whole.headline, "domain", whole.elements)
    assert evicted.elements.index == (3, 7) and len(evicted.notes) == len(whole.notes) + 1


def test_an_evicted_product_keeps_its_cause():
    def program():
        big = torch.full((20, 20), 1e30)
        product = big @ big  # origin
        others = crowd_out()
        whynan.check(product)
        return others

    assert diagnose(program, evidence_budget=40_000).cause == "overflow"


def test_an_op_larger_than_the_whole_budget_is_explained_in_full():
    def program():
        scores = torch.zeros(50, 50)
        scores[4] = -torch.inf
        weights = scores.softmax(-1)  # origin
        whynan.check(weights)

    whole, oversize = diagnose(program), diagnose(program, evidence_budget=1000)
    assert (oversize.headline, oversize.explanation) == (whole.headline, whole.explanation)
