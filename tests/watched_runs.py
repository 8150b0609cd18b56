"""Small training runs with a fault that can be switched on, for guard, watch and the callbacks."""

import copy
import linecache
import random

import numpy as np
import torch
from torch import nn

import whynan


class Net(nn.Module):
    """Has buffers and dropout. A negative `shift` makes log fail in the forward pass."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))

    def forward(self, x, shift):
        return self.body(x).squeeze(1) + torch.log(shift)


def make(optimizer=torch.optim.Adam, **options):
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    model = Net()
    return model, optimizer(model.parameters(), **{"lr": 0.01, **options})


def batches(count, bad=()):
    generator = torch.Generator().manual_seed(1)
    made = [(torch.randn(6, 4, generator=generator), torch.ones(6)) for _ in range(count)]
    for index in bad:
        made[index][1][2] = -1.0
    return made


def loss_of(model, batch):
    return model(*batch).square().mean()


def step_of(model, optimizer):
    def step(batch):
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def under_guard(step, data, model, *optimizers, **options):
    guarded = whynan.guard(model, *optimizers, **options)(step)
    for batch in data:
        guarded(batch)
    return guarded


def under_watch(step, data, model, *optimizers, **options):
    watched = whynan.watch(data, model, *optimizers, **options)
    for batch in watched:
        step(batch)
    return watched


def state_of(model, optimizer):
    return copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))


def assert_identical(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def line_of(place):
    return linecache.getline(place.file, place.line).strip()
