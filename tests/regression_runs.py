"""A small regression under `whynan.watch`, which the tests of divergence upset in various ways."""

import contextlib

import torch
from torch import nn
from torch.nn import functional as F

import whynan


class TwoLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.last = nn.Linear(8, 16), nn.Linear(16, 2)

    def forward(self, x):
        return self.last(F.leaky_relu(self.body(x), 0.2))


def watched(model, optimizer, loss_at, steps, *, reset=True, clip=None):
    """Train on `loss_at(step)` for `steps` or until the first failure, and return the watched loop."""
    loop = whynan.watch(range(steps), model, optimizer)
    with contextlib.suppress(whynan.NonFiniteError):
        for step in loop:
            if reset:
                optimizer.zero_grad()
            loss_at(step).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
    return loop


def regression(lr, steps, *, reset=True, scale=lambda step: 1.0, then=lambda loss, step: loss):
    """Fit by SGD with momentum. `lr` may be a function of the step, and `scale` multiplies the inputs."""
    torch.manual_seed(0)
    model = TwoLayers()
    optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9)

    def loss_at(step):
        optimizer.param_groups[0]["lr"] = lr(step) if callable(lr) else lr
        x = torch.randn(16, 8)
        return then(F.l1_loss(model(scale(step) * x), x[:, :2], reduction="sum"), step)

    return watched(model, optimizer, loss_at, steps, reset=reset)
