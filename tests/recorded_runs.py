"""Small training runs that drive a Recorder the way its owners do."""

import math

import torch
from torch import nn
from torch.nn import functional as F

from whynan.recording.recorder import Recorder
from whynan.torch_internals.measuring import CAN_READ_SAVED

HAS_ACTIVATIONS = CAN_READ_SAVED


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.last = nn.Linear(8, 16), nn.Linear(16, 2)

    def forward(self, x):
        return self.last(F.leaky_relu(self.body(x), 0.2))


def recorded_step(recorder, optimizer, loss):
    """One step, without zero_grad. Returns whether it was finite."""
    recorder.before_backward([loss])
    loss.backward()
    reading = recorder.read(optimizer)
    if not (reading.gradients_finite and math.isfinite(reading.loss)):
        recorder.forget()
        return False
    recorder.keep()
    optimizer.step()
    return True


def recorded_run(lr, steps, *, reset=True, scale=lambda step: 1.0, schedule=None, sign=1, **options):
    """The history of a regression that runs until `steps` or its first overflow, and the alerts it gave."""
    torch.manual_seed(0)
    model, alerts = Regressor(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    recorder = Recorder([model], on_alert=alerts.append, **options)
    for step in range(steps):
        if schedule:
            optimizer.param_groups[0]["lr"] = schedule(step)
        x = torch.randn(16, 8)
        if reset:
            optimizer.zero_grad()
        loss = sign * F.l1_loss(model(scale(step) * x), x[:, :2], reduction="sum")
        if not recorded_step(recorder, optimizer, loss):
            break
    return recorder.history(), alerts
