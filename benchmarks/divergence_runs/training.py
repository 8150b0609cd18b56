"""What the runs are built from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import SGD

Task = tuple[nn.Module, Callable[[int], Tensor]]
"""A model, and its loss on the batch of the given step."""
Momentum = partial(SGD, momentum=0.9)
Nesterov = partial(SGD, momentum=0.95, nesterov=True)


def stack(*widths: int, activation: Callable[[], nn.Module] = nn.SiLU) -> nn.Sequential:
    layers = [
        layer for i in range(len(widths) - 1) for layer in (nn.Linear(*widths[i : i + 2]), activation())
    ]
    return nn.Sequential(*layers[:-1])


@dataclass(frozen=True)
class Training:
    model: nn.Module
    optimizers: list[torch.optim.Optimizer]
    train_step: Callable[[int, Callable[[Tensor], Tensor]], None]
    """Takes the step's number, and a function to apply to the main loss before its backward pass."""
    steps: int


def fit(
    task: Callable[[], Task],
    kind: Callable[..., torch.optim.Optimizer],
    lr: float,
    steps: int = 300,
    schedule: Callable[[int], float] = lambda step: 1.0,
    reset_every: int = 1,
) -> Callable[[], Training]:
    def build() -> Training:
        model, loss = task()
        optimizer = kind(model.parameters(), lr=lr)

        def train_step(step: int, weigh: Callable[[Tensor], Tensor]) -> None:
            optimizer.param_groups[0]["lr"] = lr * schedule(step)
            if step % reset_every == 0:
                optimizer.zero_grad()
            weigh(loss(step)).backward()
            optimizer.step()

        return Training(model, [optimizer], train_step, steps)

    return build
