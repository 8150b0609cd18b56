"""A device without float64 or `take`, and whose maximum ignores NaN."""

import pytest
import torch
from torch import nn
from traced_runs import diagnose, related

import whynan


@pytest.fixture(autouse=True)
def like_mps(simulated):
    with simulated.switched(*simulated.LIKE_MPS):
        yield


def test_the_simulator_would_hide_a_nan_from_an_inf_norm():
    assert torch.linalg.vector_norm(torch.tensor([1.0, torch.nan], device="sim"), torch.inf).item() == 1


def test_a_nan_is_found_and_gets_its_cause():
    def program():
        torch.tensor([1.0, -1.0], device="sim", requires_grad=True).log().sum().backward()  # origin

    assert diagnose(program).cause == "domain"


def test_the_rerun_and_the_trial_in_float64_happen_on_the_cpu():
    def program():
        logits = torch.tensor([[0.0, -200.0], [1.0, 2.0]], device="sim", requires_grad=True)
        chances = logits.softmax(-1)  # precursor
        chances.log().sum().backward()  # origin

    finding = diagnose(program)
    assert finding.float64_avoids and related(finding)["precursor"].mechanism == "underflow"
    assert "log_softmax" in "".join(edit.text for edit in finding.fix.edits)


def test_no_edit_asks_for_float64():
    def program():
        x = torch.tensor([3e30, 1.0], device="sim", requires_grad=True)
        (x * x).log().sum().backward()  # origin

    assert not any("double" in edit.text for edit in diagnose(program).fix.edits)


def test_the_history_has_the_updates():
    model = nn.Linear(300, 2).to("sim")
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    watched = whynan.watch([torch.ones(1, 300, device="sim")] * 3, model, optimizer)
    for x in watched:
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()
    update = next(each for each in watched.history.series if each.quantity == "update" and each.layer is None)
    assert update.values[0] == pytest.approx(0.5 * 602**0.5, rel=1e-3)
