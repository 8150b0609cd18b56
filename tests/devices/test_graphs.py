"""CUDA graphs: a capture is left alone, and whynan says that it checks neither that nor a replay."""

import contextlib
import math

import pytest
import torch
from torch import nn

import whynan


@pytest.fixture
def capture(device, request):
    if device == "cuda":
        return lambda: torch.cuda.graph(torch.cuda.CUDAGraph())
    simulator = request.getfixturevalue("simulated")
    return lambda: simulator.switched("capturing")


@pytest.mark.parametrize("way", ["trace", "guard"])
def test_a_capture_is_not_spoilt_and_checking_goes_on_after_it(device, capture, way, capsys):
    model = nn.Linear(2, 2).to(device)
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.ones(3, 2, device=device)
    hidden = torch.tensor([False, True], device=device)

    def step(x):
        optimizer.zero_grad()
        scores = model(x.sqrt()) + mask
        (scores.softmax(-1) * torch.empty_like(scores).fill_(2)).sum().backward()
        optimizer.step()

    step = whynan.guard(model, optimizer)(step) if way == "guard" else step
    with (
        pytest.raises(whynan.NonFiniteError) as caught,
        whynan.trace() if way == "trace" else contextlib.nullcontext(),
    ):
        mask = torch.zeros(2, device=device).masked_fill(hidden, -math.inf)
        step(x)
        with capture():
            step(x)
        step(-x)
    assert caught.value.finding.origin.op == "sqrt"
    assert capsys.readouterr().err.count("not checked: The work that was captured in a CUDA graph") == 1


def test_a_watched_loop_that_only_replays_a_graph_is_told_so(device, capsys):
    model = nn.Linear(2, 2).to(device)
    for _ in whynan.watch(range(250), model, torch.optim.SGD(model.parameters(), 0.1)):
        pass  # `graph.replay()` calls no Python.
    assert capsys.readouterr().err.count("not checked: 100 batches in a row") == 1
