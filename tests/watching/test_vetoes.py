"""A veto stops any optimizer, and nothing of the failed step outlives it."""

import copy
import gc
import pickle
import weakref
from collections import defaultdict

import pytest
import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel
from watched_runs import assert_identical, batches, loss_of, make, step_of, under_guard, under_watch

import whynan

ENTRIES = pytest.mark.parametrize("under", [under_guard, under_watch])


class Careless(Optimizer):
    """It counts its steps, decays the weights, and assumes that every gradient is there."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})
        self.count = 0

    def step(self, closure=None):
        loss = closure and closure()
        self.count += 1
        for weight in self.param_groups[0]["params"]:
            weight.data.mul_(0.99).sub_(weight.grad, alpha=0.1 / self.count)
        return loss


class Lookahead(Optimizer):
    """As such wrappers usually do, it never calls `Optimizer.__init__`."""

    def __init__(self, parameters, lr):
        self.optimizer = torch.optim.SGD(parameters, lr)
        self.param_groups, self.state, self.count = self.optimizer.param_groups, defaultdict(dict), 0

    def zero_grad(self):
        self.optimizer.zero_grad()

    def step(self, closure=None):
        loss = self.optimizer.step(closure)
        self.count += 1
        for weight in self.param_groups[0]["params"] if self.count % 2 else []:
            slow = self.state[weight].setdefault("slow", weight.detach().clone())
            weight.data.copy_(slow.lerp_(weight.data, 0.5))
        return loss


class Sharpness(Optimizer):
    """It climbs along the gradients that it is given, and only then calls its closure."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self, closure):
        weights = self.param_groups[0]["params"]
        climbs = [0.01 * weight.grad for weight in weights]
        torch._foreach_add_([weight.data for weight in weights], climbs)
        closure()
        for weight, climb in zip(weights, climbs, strict=True):
            weight.data.sub_(climb + 0.01 * weight.grad)


@ENTRIES
@pytest.mark.parametrize(
    ("kind", "closure"),
    [(Careless, False), (Careless, True), (Lookahead, False), (Lookahead, True), (Sharpness, True)],
)
def test_a_skipped_step_is_as_if_its_batch_had_never_come(under, kind, closure):
    def train(data, run):
        model, optimizer = make(kind)
        model.body[2].p = 0

        def step(batch):
            def differentiate():
                optimizer.zero_grad()
                (model(*batch) * batch[1].sqrt()).square().mean().backward()

            if kind is Sharpness or not closure:
                differentiate()
            optimizer.step(*[differentiate] * closure)

        run(step, data, model, optimizer)
        assert "step" not in vars(optimizer)
        return model.state_dict()

    data = batches(6, bad=[2])
    watched = train(data, lambda *arguments: under(*arguments, on_failure="skip"))
    assert_identical(watched, train(data[:2] + data[3:], lambda step, data, *_: list(map(step, data))))


@ENTRIES
def test_the_rest_of_the_body_copies_no_bad_buffer(under):
    model, optimizer = make()
    average, saved = AveragedModel(model, use_buffers=True), []

    def step(batch):
        optimizer.zero_grad()
        model(batch[0] * batch[1].sqrt()[:, None], batch[1].abs()).square().mean().backward()
        optimizer.step()
        average.update_parameters(model)
        saved.append(copy.deepcopy(model.state_dict()))

    assert under(step, batches(4, bad=[2]), model, optimizer, on_failure="skip").skipped == 1
    assert all(each.isfinite().all() for state in (average.state_dict(), *saved) for each in state.values())


@ENTRIES
def test_a_lazy_module_is_watched(under):
    model = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(x):
        optimizer.zero_grad()
        model(x.log()).square().sum().backward()
        optimizer.step()

    good = torch.rand(3, 2) + 1
    assert under(step, [good, -good, good], model, optimizer, on_failure="skip").skipped == 1
    assert all(each.isfinite().all() for each in model.state_dict().values())


class Trainer:
    def __init__(self):
        self.model, self.optimizer = make()
        self.step = whynan.guard(self.model, self.optimizer, on_failure="skip", writer=lambda *_: None)(
            self.step
        )

    def step(self, batch):
        self.optimizer.zero_grad()
        loss_of(self.model, batch).backward()
        self.optimizer.step()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda trainer: pickle.loads(pickle.dumps(trainer))])
def test_a_copy_of_a_guarded_trainer_guards_its_own_model(duplicate):
    original, (good, bad) = Trainer(), batches(2, bad=[1])
    original.step(good)
    before, other = copy.deepcopy(original.model.state_dict()), duplicate(original)
    other.step(good)
    other.step(bad)
    assert (original.step.skipped, other.step.skipped) == (0, 1)
    assert_identical(original.model.state_dict(), before)
    assert not torch.equal(other.model.body[0].weight, original.model.body[0].weight)


@ENTRIES
def test_a_watched_model_dies_without_the_collector(under):
    def trial():
        model, optimizer = make()
        under(step_of(model, optimizer), batches(3), model, optimizer)
        return weakref.ref(model), weakref.ref(optimizer)

    trial()
    gc.disable()
    try:
        assert [reference() for reference in trial()] == [None, None]
    finally:
        gc.enable()
