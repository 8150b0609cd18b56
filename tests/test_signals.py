"""An exception from the program's signal handler reaches the program, wherever in whynan it lands.

Python runs a handler when a function starts and when a call into C returns. A profile function is called at
just those points, so the tests send a real signal from each of them in turn.
"""

import contextlib
import dis
import gc
import os
import signal
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import whynan

OWN_FOLDER = os.path.dirname(whynan.__file__)
CALLED_BY_THE_COLLECTOR = "gc_callback"
"""Hypothesis leaves a callback of this name installed, and Python itself swallows what it raises."""


class Preempted(RuntimeError):
    pass


@pytest.fixture(autouse=True)
def handler(faults_become_notes):
    def preempt(*_):
        raise Preempted("the value is not finite")

    before = signal.signal(signal.SIGUSR1, preempt)
    yield
    signal.signal(signal.SIGUSR1, before)


@pytest.fixture(autouse=True)
def small_heap():
    """Each trace searches the heap for its model, and these tests start a thousand."""
    gc.freeze()
    yield
    gc.unfreeze()


class Interrupter:
    """Sends one signal in each call of `run`, at a point of whynan's code that has not had one."""

    def __init__(self):
        self.points, self.last = set(), None

    def run(self, work):
        """Return whether there was such a point left."""
        self.last = None
        try:
            sys.setprofile(self._profile)
            work()
        except Preempted:
            return True
        finally:
            sys.setprofile(None)
        assert self.last is None, f"swallowed at {self.last}"
        return False

    def _profile(self, frame, event, _):
        code = frame.f_code
        is_start = event == "call" and dis.opname[code.co_code[frame.f_lasti]] == "RESUME"
        caller = frame.f_back if is_start and not code.co_filename.startswith(OWN_FOLDER) else frame
        if (is_start or event == "c_return") and caller.f_code.co_filename.startswith(OWN_FOLDER):
            block = frame.f_back.f_code.co_qualname if code.co_name.startswith("__e") else ""
            point = (code.co_qualname, frame.f_lineno, frame.f_lasti, block)
            if point not in self.points and code.co_name != CALLED_BY_THE_COLLECTOR:
                self.points.add(point)
                self.last = point
                signal.raise_signal(signal.SIGUSR1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(2, 2), nn.BatchNorm1d(2)

    def forward(self, x):
        return self.norm(self.layer(x)).masked_fill(torch.tensor([True, False]), -torch.inf).exp()


def training(closure):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step(x):
        def differentiate():
            optimizer.zero_grad()
            model(x.log()).sum().backward()

        if closure:
            optimizer.step(differentiate)
        else:
            differentiate()
            optimizer.step()

    return model, optimizer, step


GOOD = torch.tensor([[1.0, 2.0], [3.0, 5.0]])


def assert_explained(work, point):
    assert torch.is_grad_enabled(), point
    with pytest.raises(whynan.NonFiniteError) as caught:
        work()
    finding = caught.value.finding
    assert (finding.origin.op, finding.origin.module, finding.phase) == ("log", None, "forward"), point


def assert_a_loader_dies_with_its_loop():
    model, optimizer, step = training(closure=False)
    loader = DataLoader(GOOD, batch_size=2, num_workers=1)  # Workers draw their indices as it starts.
    for batch in whynan.watch(loader, model, optimizer):
        step(batch)
    sampler = weakref.ref(loader.batch_sampler)
    del loader
    gc.collect()
    assert sampler() is None


def patched():
    step = torch.optim.SGD.step.__closure__
    return (
        torch.autograd._engine_run_backward,
        torch.amp.GradScaler.step,
        [cell.cell_contents for cell in step],
    )


def test_under_the_tracer(capsys):
    (_, _, step), interrupter = training(closure=False), Interrupter()

    def epoch():
        for x in DataLoader(GOOD, batch_size=2):
            step(x)

    is_interrupted = True
    while is_interrupted:
        with whynan.trace():
            is_interrupted = interrupter.run(epoch)
            nn.Identity()(GOOD)
            assert_explained(lambda: whynan.check((-GOOD).log()), interrupter.last)
    assert len(interrupter.points) > 300
    assert_a_loader_dies_with_its_loop()
    assert "fault" not in (said := capsys.readouterr().err) and "could not" not in said


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize("entry", ["guard", "watch"])
def test_under_a_watcher(entry, closure, capsys):
    (model, optimizer, step), interrupter = training(closure), Interrupter()
    before, options = patched(), {"on_failure": "skip", "max_skips": 10**6}
    guarded = whynan.guard(model, optimizer, **options)(step)

    def train(x):
        if entry == "guard":
            guarded(x)
            return
        with contextlib.closing(iter(whynan.watch([x], model, optimizer, **options))) as batches:
            for batch in batches:
                step(batch)

    while interrupter.run(lambda: train(GOOD)):
        assert torch.is_grad_enabled(), interrupter.last
        weight, skipped = model.norm.bias.clone(), guarded.skipped
        step(GOOD)
        assert not torch.equal(weight, model.norm.bias), interrupter.last
        assert patched() == before and not optimizer._optimizer_step_pre_hooks, interrupter.last
        train(-GOOD)
        assert guarded.skipped == skipped + 1 and model.layer.weight.isfinite().all(), interrupter.last
    assert len(interrupter.points) > 300
    assert_a_loader_dies_with_its_loop()
    assert "fault" not in capsys.readouterr().err
