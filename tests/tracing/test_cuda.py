"""Tracing on a GPU. These skip without one."""

import math
import warnings

import pytest
import torch
from torch import nn
from traced_runs import assert_unchanged, diagnose, related

import whynan

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize(("value", "cause"), [(-1.0, "domain"), (0.0, "singular-gradient")])
def test_the_origin_is_found_in_both_passes(value, cause):
    def program():
        x = torch.tensor([1.0, value], device="cuda", requires_grad=True)
        x.sqrt().cpu().sum().backward()  # origin

    finding = diagnose(program)
    assert (finding.cause, finding.elements.index) == (cause, (1,))


def test_a_precursor_is_found_under_autocast():
    def program():
        with torch.autocast("cuda", torch.float16):
            chance = torch.tensor([-30.0], device="cuda").half().sigmoid()  # precursor
            whynan.check(chance.log())  # origin

    assert related(diagnose(program))["precursor"].mechanism == "underflow"


def test_training_with_a_mask_is_bit_identical():
    def program():
        model = nn.Linear(8, 8).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(3):
            scores = model(torch.randn(8, 8).cuda())
            scores.masked_fill(torch.eye(8).bool().cuda(), -math.inf).softmax(-1)[0, 1].backward()
            optimizer.step()
        return model.state_dict()

    assert_unchanged(program)


def test_a_clean_op_costs_at_most_one_sync():
    x, count = torch.ones(8, device="cuda"), torch.ones((), dtype=torch.int64, device="cuda")
    with whynan.trace(), warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            torch.var_mean(x * 2)
            count.item()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    # The explicit `item` shows that syncs are being counted. Each of the two ops may add one.
    assert 1 <= sum("called a synchronizing" in str(warning.message) for warning in caught) <= 3
