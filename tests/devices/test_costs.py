"""Syncs and launches per step, which the simulator counts."""

import contextlib

import pytest
import torch
from torch import nn

import whynan


def transformer():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2), (2, 6, 16)


def convolutional():
    layers = (each for _ in range(12) for each in (nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU(True)))
    return nn.Sequential(*layers), (2, 4, 5, 5)


def per_step(simulator, make, way):
    torch.manual_seed(0)
    model, shape = make()
    optimizer = torch.optim.AdamW(model.to("sim").parameters(), 1e-5)
    data, counts = [torch.randn(shape).to("sim")] * 26, []
    with whynan.trace() if way == "trace" else contextlib.nullcontext():
        for x in whynan.watch(data, model, optimizer) if way == "watch" else data:
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            counts.append(simulator.counts())
    return [sum(each.get(kind, 0) for each in counts[10:]) / 16 for kind in ("sync", "launch")]


@pytest.mark.parametrize("make", [transformer, convolutional])
def test_a_step(simulated, make):
    (_, plain), watched, traced = (per_step(simulated, make, way) for way in ("plain", "watch", "trace"))
    assert watched[0] == 1 and watched[1] <= 1.15 * plain
    assert traced[0] <= 0.45 * plain and traced[1] <= 2.2 * plain


def syncs_of_a_pass(simulator, rows=2, accumulates=False, **options):
    model = nn.Sequential(*[each for _ in range(16) for each in (nn.Linear(64, 64), nn.Tanh())]).to("sim")
    with whynan.trace(**options):
        for _ in range(2):
            if not accumulates:
                model.zero_grad()
            loss = model(torch.ones(rows, 64, device="sim")).sum()
            simulator.counts()
            loss.backward()
        counts = simulator.counts()
    return counts["sync"], counts.get("launch:copy", 0)


def test_a_clean_pass_takes_a_few_syncs_and_copies_no_gradient(simulated):
    syncs, copies = syncs_of_a_pass(simulated)
    assert syncs <= 8 and copies <= 8


def test_a_pass_that_would_need_much_more_memory_is_traced(simulated):
    untraced, _ = syncs_of_a_pass(simulated, accumulates=True)
    traced, _ = syncs_of_a_pass(simulated, accumulates=True, evidence_budget=1 << 16)
    assert untraced <= 32 + 8 and traced >= 64


def test_a_list_of_tensors_is_scanned_in_one_sync(simulated):
    tensors = [torch.ones(3, device="sim") for _ in range(20)]
    with whynan.trace():
        simulated.counts()
        torch._foreach_exp(tensors)
        counts = simulated.counts()
    assert (counts["sync"], counts["launch"]) == (1, 4)
