"""Small training runs under `whynan.guard`, for the tests of the history."""

import contextlib

import torch
from torch import nn
from torch.nn import functional as F

import whynan
from whynan.torch_internals.autograd import CAN_READ_SAVED

HAS_ACTIVATIONS = CAN_READ_SAVED


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.last = nn.Linear(8, 16), nn.Linear(16, 2)

    def forward(self, x):
        return self.last(F.leaky_relu(self.body(x), 0.2))


def update(optimizer, loss):
    """One step, without zero_grad."""
    loss.backward()
    optimizer.step()


def recorded_run(lr, steps, *, schedule=None, **options):
    """The history of a regression that runs until `steps` or its first overflow."""
    torch.manual_seed(0)
    model = Regressor()
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)

    @whynan.guard(model, optimizer, **options)
    def train(x):
        optimizer.zero_grad()
        update(optimizer, F.l1_loss(model(x), x[:, :2], reduction="sum"))

    with contextlib.suppress(whynan.NonFiniteError):
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = schedule(step) if schedule else lr
            train(torch.randn(16, 8))
    return train.history
