"""Each job of a sweep counts its own steps, and the optimizers of one job count together."""

import copy
import threading

import pytest
import torch
from recorded_runs import Regressor
from torch import nn
from torch.optim import SGD, Adam

import whynan


def train(model, optimizer, steps, bad=None):
    for step in range(steps):
        optimizer.zero_grad()
        model(torch.full((2, 8), 2.0 * (step != bad)).log()).square().mean().backward()
        optimizer.step()


def job(steps, bad=None, model=None):
    model = model or Regressor()
    train(model, optimizer := SGD(model.parameters(), 0.01), steps, bad)
    return model, optimizer


def failure(program):
    torch.manual_seed(0)
    with pytest.raises(whynan.NonFiniteError) as caught, whynan.trace() as trace:
        program()
    assert caught.value.finding == trace.findings[0]
    return caught.value.finding, trace.history


def one_call_after_another():
    job(10)
    job(10, bad=3)


def keeping_every_job():
    return [job(5, bad) for bad in (None, None, 3)]


def in_one_loop():
    for kind, bad in (SGD, None), (Adam, None), (SGD, 3):
        model = Regressor()
        optimizer = kind(model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        train(model, optimizer, 5, bad)
        scheduler.step()


def from_one_seed():
    for bad in None, None, 3:
        torch.manual_seed(1)
        job(5, bad)


def from_one_checkpoint():
    pretrained = Regressor()
    for bad in None, None, 3:
        job(5, bad, copy.deepcopy(pretrained))


def on_one_frozen_backbone():
    backbone = nn.Linear(8, 8).requires_grad_(False)
    for bad in None, None, 3:
        job(5, bad, nn.Sequential(backbone, nn.Linear(8, 1)))


def two_optimizers_each():
    for bad in None, 3:
        first, second = Regressor(), Regressor()
        optimizers = SGD(first.parameters(), 0.01), SGD(second.parameters(), 0.01)
        train(first, optimizers[0], 5, bad)
        train(second, optimizers[1], 5)


@pytest.mark.parametrize(
    "sweep",
    [
        one_call_after_another,
        keeping_every_job,
        in_one_loop,
        from_one_seed,
        from_one_checkpoint,
        on_one_frozen_backbone,
        two_optimizers_each,
    ],
)
def test_a_job_counts_its_own_steps(sweep):
    finding, history = failure(sweep)
    assert (finding.step, finding.earlier_steps) == (3, 10)
    assert (history.steps, history.whole("loss").steps) == (3, (0, 1, 2))


def swapped():
    model, _ = job(10)
    train(model, Adam(model.parameters()), 5, bad=3)


def another_part_of_the_model():
    model = Regressor()
    train(model, SGD(model.last.parameters(), 0.01), 10)
    train(model, SGD(model.body.parameters(), 0.01), 5, bad=3)


def inner_optimizers():
    model = Regressor()
    optimizer = SGD(model.parameters(), 0.01)
    for epoch in range(3):
        train(model, optimizer, 3)
        job(2, bad=0 if epoch == 2 else None)


def inner_optimizers_before_the_first_outer_step():
    model = Regressor()
    optimizer = SGD(model.parameters(), 0.01)
    for _ in range(3):
        job(5)
        job(5)
        train(model, optimizer, 5, bad=3)


def federated():
    shared = Regressor()
    for bad in None, 3:
        states = [job(5, bad, copy.deepcopy(shared))[0].state_dict() for _ in range(2)]
        shared.load_state_dict({key: (states[0][key] + states[1][key]) / 2 for key in states[0]})


def an_earlier_job_goes_on():
    model, optimizer = job(5)
    job(5)
    train(model, optimizer, 5, bad=3)


def beside_a_thread():
    trained, may_end = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: (job(10), trained.set(), may_end.wait()))
    thread.start()
    try:
        assert trained.wait(60)
        job(5, bad=3)
    finally:
        may_end.set()
        thread.join()


@pytest.mark.parametrize(
    "program",
    [
        swapped,
        another_part_of_the_model,
        inner_optimizers,
        inner_optimizers_before_the_first_outer_step,
        federated,
        an_earlier_job_goes_on,
        beside_a_thread,
    ],
)
def test_the_optimizers_of_one_job_count_together(program):
    finding, history = failure(program)
    assert (finding.step, finding.earlier_steps, history.steps) == (13, 0, 13)


def test_a_divergence_is_told_as_if_its_job_had_run_alone():
    def diverge():
        torch.manual_seed(1)
        model = Regressor()
        train(model, SGD(model.parameters(), 5.0), 100)

    (alone, history), (swept, swept_history) = failure(diverge), failure(lambda: (job(20), diverge()))
    assert alone.cause == "divergence"
    assert (swept.step, swept.headline, swept.divergence) == (alone.step, alone.headline, alone.divergence)
    assert swept_history == history


@pytest.mark.parametrize(("bad", "steps"), [(None, 9), (3, 4)])
def test_the_history_is_that_of_the_job_that_failed_or_else_the_longest(bad, steps):
    sent = []
    with whynan.trace(on_failure="warn", writer=lambda scalars, step: sent.append(step)) as trace:
        job(4, bad)
        job(9)
        job(0)
    assert trace.history.steps == steps
    assert max(sent) > 9


def test_a_lazy_model_begins_a_job_too():
    finding, _ = failure(lambda: (job(5, None, nn.LazyLinear(1)), job(5, 3, nn.LazyLinear(1))))
    assert finding.step == 3
