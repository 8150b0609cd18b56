"""What the runs are built from."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from divergence_runs.training import Training
from torch import Tensor, nn

Batch = tuple[Tensor, Tensor]
Task = tuple[nn.Module, Callable[[int], Batch], Callable[[Tensor, Tensor], Tensor]]
"""A model, a function that draws inputs and targets for so many samples, and the loss on those."""
Optimizers = Callable[..., torch.optim.Optimizer]


@dataclass(frozen=True)
class Fault:
    """What goes wrong in `steps` steps, from step `at` on."""

    at: int
    steps: int = 1
    corrupt: Callable[[Tensor, Tensor], Batch] = lambda x, y: (x, y)
    lr_factor: float = 1.0
    change_state: Callable[[torch.optim.Optimizer], object] = lambda optimizer: None


@dataclass(frozen=True)
class Run:
    task: Callable[[], Task]
    kind: Optimizers
    lr: float
    steps: int = 600
    batch_size: int = 32
    last_batch: tuple[int, int] | None = None
    """The steps of an epoch, and the size of its last batch."""
    schedule: Callable[[int], float] = lambda step: 1.0
    clip: float | None = None
    fault: Fault | None = None

    def __call__(self) -> Training:
        model, draw, loss = self.task()
        optimizer = self.kind(model.parameters(), lr=self.lr)

        def train_step(step: int, weigh: Callable[[Tensor], Tensor]) -> None:
            is_last = self.last_batch and (step + 1) % self.last_batch[0] == 0
            batch = draw(self.last_batch[1] if is_last else self.batch_size)
            lr = self.lr * self.schedule(step)
            if (fault := self.fault) and fault.at <= step < fault.at + fault.steps:
                batch, lr = fault.corrupt(*(part.clone() for part in batch)), lr * fault.lr_factor
                fault.change_state(optimizer)
            optimizer.param_groups[0]["lr"] = lr
            optimizer.zero_grad()
            weigh(loss(*batch)).backward()
            if self.clip:
                nn.utils.clip_grad_norm_(model.parameters(), self.clip)
            optimizer.step()

        return Training(model, [optimizer], train_step, self.steps)


def gan(
    networks: Callable[[], tuple[nn.Module, nn.Module]],
    draw: Callable[[], Batch],
    losses: tuple[Callable[[Tensor, Tensor], Tensor], Callable[[Tensor], Tensor]],
    kind: Optimizers,
    lr: float,
    steps: int = 800,
) -> Callable[[], Training]:
    """`draw` gives noise and real samples. `losses` has the critic's, and then the generator's."""

    def build() -> Training:
        generator, critic = networks()
        optimizers = [kind(each.parameters(), lr=lr) for each in (critic, generator)]

        def train_step(step: int, weigh: Callable[[Tensor], Tensor]) -> None:
            noise, real = draw()
            fake = generator(noise)
            optimizers[0].zero_grad()
            weigh(losses[0](critic(real), critic(fake.detach()))).backward()
            optimizers[0].step()
            optimizers[1].zero_grad()
            weigh(losses[1](critic(fake))).backward()
            optimizers[1].step()

        return Training(nn.ModuleList([generator, critic]), optimizers, train_step, steps)

    return build


def sampler(x: Tensor, y: Tensor) -> Callable[[int], Batch]:
    """Return a function that draws batches from a fixed dataset."""

    def draw(size: int) -> Batch:
        rows = torch.randint(len(x), (size,))
        return x[rows], y[rows]

    return draw


def warm_up(steps: int) -> Callable[[int], float]:
    return lambda step: min((step + 1) / steps, 1)


def restarts(period: int) -> Callable[[int], float]:
    return lambda step: (1 + math.cos(math.pi * (step % period) / period)) / 2


def one_target(value: float) -> Callable[[Tensor, Tensor], Batch]:
    def corrupt(x: Tensor, y: Tensor) -> Batch:
        y.view(-1)[0] = value
        return x, y

    return corrupt


def one_input(value: float) -> Callable[[Tensor, Tensor], Batch]:
    def corrupt(x: Tensor, y: Tensor) -> Batch:
        x.view(-1)[0] = value
        return x, y

    return corrupt


def scaled(inputs: float = 1, targets: float = 1) -> Callable[[Tensor, Tensor], Batch]:
    return lambda x, y: (x * inputs, y * targets)


def misaligned(x: Tensor, y: Tensor) -> Batch:
    """Give each sample the target of its neighbour."""
    return x, y.roll(1, 0)


def lose_state(optimizer: torch.optim.Optimizer) -> None:
    """As when a run is resumed from the weights alone."""
    optimizer.state.clear()


def round_second_moments(optimizer: torch.optim.Optimizer) -> None:
    """As when Adam's state is saved in float16, where small second moments underflow."""
    for state in optimizer.state.values():
        state["exp_avg_sq"] = state["exp_avg_sq"].half().float()
