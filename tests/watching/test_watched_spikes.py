"""A spike under each way of watching: reported once, skipped on request, and cited by a later failure."""

import math

import pytest
import torch
from attached_runs import attached, failure_of
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from watched_runs import assert_identical, state_of

import whynan


def regression():
    torch.manual_seed(0)
    x = torch.randn(960, 8)
    y = x.sum(1, keepdim=True)
    y[805] = -9999.0
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step(batch):
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(model(batch[0]), batch[1])).backward()
        optimizer.step()
        return loss

    return step, DataLoader(TensorDataset(x, y), 8), model, optimizer


def test_a_spike_is_reported_and_changes_nothing(run, capsys):
    step, loader, *plain = regression()
    list(map(step, loader))
    step, loader, *watched = regression()
    results = run(step, loader, *watched)
    assert_identical(state_of(*watched), state_of(*plain))
    said = capsys.readouterr().err
    assert said.count("spike at step 100") == 1 and "-9999" in said
    assert (results.findings, results.skipped) == ([], 0)


def test_a_skipped_spike_leaves_the_training_as_if_its_batch_had_never_come(run):
    step, loader, *plain = regression()
    [step(batch) for count, batch in enumerate(loader) if count != 100]
    step, loader, *watched = regression()
    assert run(step, loader, *watched, skip_spikes=True).skipped == 1
    assert_identical(state_of(*watched), state_of(*plain))


def test_the_same_sample_is_skipped_in_every_epoch_and_reported_once():
    with attached(skip_spikes=True) as session:
        step, loader, *_ = regression()
        for _ in range(3):
            for batch in loader:
                step(batch)
    (spike,) = session.spikes
    assert (spike.samples.indices, spike.was_skipped, session.skipped) == (("805",), True, 3)
    assert spike.layer is not None


def test_a_later_failure_cites_the_spike():
    def program():
        step, loader, *_ = regression()
        for count, (x, y) in enumerate(loader):
            step((x, y / (count != 110)))

    assert any("There was a spike at step 100" in note for note in failure_of(program).notes)


def test_pythons_overflow_is_diagnosed_without_a_trace():
    def program():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 50))
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
        for step in range(100):
            optimizer.param_groups[0]["lr"] = 20 if step > 20 else 1e-3
            tokens = torch.randint(50, (65,))
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(model(tokens[:-1]), tokens[1:])).backward()
            optimizer.step()
            math.exp(loss.item())

    assert failure_of(program).cause == "divergence"


def test_the_option_takes_a_boolean():
    with pytest.raises(TypeError, match="skip_spikes must be True or False"):
        whynan.guard(*regression()[2:], skip_spikes="yes")
