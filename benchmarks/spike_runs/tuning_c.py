"""The runs on which the caution of the first 64 steps was chosen."""

from __future__ import annotations

import copy
from dataclasses import replace
from functools import partial

import torch
from divergence_runs.training import Momentum, Nesterov, stack
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, Adamax, AdamW, RAdam, RMSprop

from spike_runs.training import (
    Batch,
    Fault,
    Run,
    Task,
    gan,
    lose_state,
    misaligned,
    one_input,
    one_target,
    restarts,
    sampler,
    scaled,
    warm_up,
)


def demand(loss=F.mse_loss) -> Task:
    """A forecast of the next values of a seasonal series."""
    model, time = stack(16, 40, 4, activation=nn.GELU), torch.arange(6000.0)
    series = (time / 4).sin() + 0.5 * (time / 29).sin() + 0.2 * torch.randn(6000)
    windows = series.unfold(0, 20, 1)
    return model, sampler(windows[:, :16], windows[:, 16:]), lambda x, y: loss(model(x), y)


def rings(noise: float = 0.25, smoothing: float = 0.0) -> Task:
    """A classifier of concentric rings, with layer norm."""
    model = nn.Sequential(nn.Linear(3, 32), nn.LayerNorm(32), nn.ReLU(), stack(32, 32, 4))
    y = torch.randint(4, (6000,))
    x = F.normalize(torch.randn(6000, 3)) * (y[:, None] + 0.5 + noise * torch.randn(6000, 1)) / 2
    return model, sampler(x, y), lambda x, y: F.cross_entropy(model(x), y, label_smoothing=smoothing)


def sums() -> Task:
    """A language model that predicts the sum of its last two tokens, which are sometimes noise."""
    model = nn.Sequential(nn.Embedding(11, 12), nn.Flatten(), stack(36, 64, 11, activation=nn.GELU))
    x = torch.randint(11, (6000, 3))
    y = torch.where(torch.rand(6000) < 0.05, torch.randint(11, (6000,)), x[:, 1:].sum(1) % 11)
    return model, sampler(x, y), lambda x, y: F.cross_entropy(model(x), y)


def compressor(noise: float = 0.1) -> Task:
    """A linear autoencoder. Without noise, its loss falls to rounding error."""
    model = nn.Sequential(nn.Linear(12, 4), nn.Linear(4, 12))
    x = torch.randn(3000, 4) @ torch.randn(4, 12) / 2 + noise * torch.randn(3000, 12)
    return model, sampler(x, x), lambda x, y: F.mse_loss(model(x), y)


def flow() -> Task:
    """An affine coupling layer, whose likelihood loss turns negative."""
    model, x = stack(2, 32, 4, activation=nn.Tanh), torch.randn(5000, 2)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        shift, log_scale = model(x).chunk(2, 1)
        return (((y - shift) * log_scale.exp()).square() / 2 - log_scale).sum(1).mean()

    return model, sampler(x, x.flip(1).tanh() + 0.1 * torch.randn(5000, 2)), loss


def twins() -> Task:
    """A negative cosine similarity between two views, which approaches -1."""
    model, x = stack(10, 32, 6), torch.randn(4000, 10)
    y = x[:, :6] + 0.2 * torch.randn(4000, 6)
    return model, sampler(x, y), lambda x, y: -F.cosine_similarity(model(x), y).mean()


def visits() -> Task:
    """Poisson regression on counts."""
    model, x = stack(6, 24, 1), torch.randn(5000, 6)
    y = torch.poisson((1 + 0.6 * x[:, :1] - 0.4 * x[:, 1:2].abs()).exp())
    return model, sampler(x, y), lambda x, y: F.poisson_nll_loss(model(x), y)


def steering(is_normalised: bool = False) -> Task:
    """A Gaussian policy gradient that steers a point to the origin in five moves."""
    model = stack(2, 24, 2, activation=nn.Tanh)

    @torch.no_grad()
    def draw(size: int) -> Batch:
        place, seen, rewards = 2 * torch.randn(size, 2), [], []
        for _ in range(5):
            move = model(place) + 0.5 * torch.randn(size, 2)
            seen.append(torch.cat([place, move], 1))
            place = place + 0.5 * move
            rewards.append(-place.norm(dim=1))
        return torch.cat(seen), torch.stack(rewards).flip(0).cumsum(0).flip(0).flatten()

    def loss(x: Tensor, returns: Tensor) -> Tensor:
        weights = (returns - returns.mean()) / returns.std() if is_normalised else returns
        return (2 * (x[:, 2:] - model(x[:, :2])).square().sum(1) * weights).mean()

    return model, draw, loss


def maze(sync: int = 40, loss=F.mse_loss) -> Task:
    """Q-learning with a target network on a slippery grid, which has a pit and a goal."""
    model, cells = stack(25, 48, 4, activation=nn.ReLU), torch.eye(25)
    target, moves, count = copy.deepcopy(model), torch.tensor([[0, 1], [1, 0], [0, -1], [-1, 0]]), 0

    @torch.no_grad()
    def draw(size: int) -> Batch:
        nonlocal count
        if (count := count + 1) % sync == 0:
            target.load_state_dict(model.state_dict())
        place, (action, slip) = torch.randint(5, (size, 2)), torch.randint(4, (2, size))
        after = (place + moves[torch.where(torch.rand(size) < 0.2, slip, action)]).clamp(0, 4)
        start, end = (each[:, 0] * 5 + each[:, 1] for each in (place, after))
        reward = 10.0 * (end == 24) - 10.0 * (end == 12)
        return torch.stack([start, action], 1), torch.where(
            reward != 0, reward, 0.9 * target(cells[end]).amax(1)
        )

    return model, draw, lambda x, y: loss(model(cells[x[:, 0]]).gather(1, x[:, 1:])[:, 0], y)


def late_domain(arrives: int = 350) -> Task:
    """A sensor reads nearly zero for long, while Adam takes steps of the usual size on its weights."""
    model, count = stack(9, 24, 24, 2, activation=nn.ReLU), 0

    def draw(size: int) -> Batch:
        nonlocal count
        x, count = torch.randn(size, 9), count + 1
        x[:, 3:] *= 1 if count > arrives else 1e-3
        return x, x[:, :2] * x[:, 2:3].sigmoid() + 0.1 * torch.randn(size, 2)

    return model, draw, lambda x, y: F.mse_loss(model(x), y)


def grid() -> Batch:
    return torch.randn(40, 6), torch.randint(-1, 2, (40, 2)) + 0.05 * torch.randn(40, 2)


def rivals() -> tuple[nn.Module, nn.Module]:
    return stack(6, 40, 2, activation=nn.LeakyReLU), stack(2, 40, 20, 1, activation=nn.GELU)


RELATIVISTIC = (lambda real, fake: F.softplus(fake - real).mean(), lambda fake: -fake.mean())
SQUARES = (
    lambda real, fake: ((real - 1).square() + (fake + 1).square()).mean(),
    lambda fake: fake.square().mean(),
)
absolute_demand, clean_rings, lossless = (
    partial(demand, F.l1_loss),
    partial(rings, 0.1),
    partial(compressor, 0),
)

HEALTHY = {
    "demand, long": Run(demand, AdamW, 0.002, steps=3000),
    "demand, warm-up": Run(demand, Momentum, 0.1, steps=800, schedule=warm_up(250)),
    "demand, restarts": Run(demand, Adam, 0.01, steps=1000, schedule=restarts(300)),
    "demand, batch size 1": Run(demand, RMSprop, 0.001, steps=2000, batch_size=1),
    "demand, last batch of 1": Run(demand, Adam, 0.003, steps=800, batch_size=48, last_batch=(125, 1)),
    "demand, L1, clipped": Run(absolute_demand, Nesterov, 0.03, steps=800, clip=0.1),
    "rings, restarts": Run(rings, Momentum, 0.05, steps=1000, schedule=restarts(250)),
    "rings, batch size 1": Run(rings, Adam, 0.001, steps=2000, batch_size=1),
    "rings, last batch of 4": Run(rings, AdamW, 0.003, steps=800, batch_size=128, last_batch=(47, 4)),
    "rings, smoothed labels": Run(partial(rings, 0.1, 0.1), RAdam, 0.01, steps=800),
    "clean rings, converging": Run(clean_rings, Adam, 0.003, steps=2000),
    "sums, warm-up, clipped": Run(sums, AdamW, 0.01, steps=1200, schedule=warm_up(100), clip=0.5),
    "sums, restarts": Run(sums, AdamW, 0.01, steps=1200, batch_size=64, schedule=restarts(400)),
    "lossless, SGD": Run(lossless, SGD, 0.3, steps=1000),
    "lossless, Adam": Run(lossless, Adam, 0.01, steps=2500),
    "compressor, last batch of 3": Run(compressor, Adamax, 0.01, steps=800, last_batch=(94, 3)),
    "flow": Run(flow, Adam, 0.003, steps=1500, batch_size=64),
    "flow, warm-up, clipped": Run(flow, AdamW, 0.01, steps=1000, schedule=warm_up(200), clip=2.0),
    "twins": Run(twins, Momentum, 0.1, steps=800),
    "visits": Run(visits, Adam, 0.005, steps=1200, batch_size=16),
    "visits, batch size 1, clipped": Run(visits, SGD, 0.005, steps=1500, batch_size=1, clip=5.0),
    "steering, one episode": Run(steering, Adam, 0.003, steps=800, batch_size=1),
    "steering, normalised": Run(partial(steering, True), Adam, 0.01, steps=800, batch_size=8),
    "maze": Run(maze, Adam, 0.003, steps=1200),
    "maze, batch size 1": Run(maze, SGD, 0.005, steps=1500, batch_size=1),
    "maze, Huber, clipped": Run(partial(maze, 200, F.huber_loss), RMSprop, 0.002, steps=1200, clip=1.0),
    "GAN, relativistic critic": gan(rivals, grid, RELATIVISTIC, partial(Adam, betas=(0.0, 0.99)), 0.001),
    "GAN, least squares": gan(rivals, grid, SQUARES, partial(Adam, betas=(0.5, 0.999)), 0.002),
}

_FAULTY = {
    "demand, a target of -32768": Run(demand, AdamW, 0.003, fault=Fault(340, corrupt=one_target(-32768))),
    "demand, a target of 40": Run(demand, Momentum, 0.05, fault=Fault(160, corrupt=one_target(40))),
    "demand, an input of 999": Run(demand, Adam, 0.003, fault=Fault(70, corrupt=one_input(999))),
    "demand, L1, a shard in other units": Run(
        absolute_demand, Adam, 0.003, fault=Fault(300, 15, scaled(10, 10))
    ),
    "demand, batch size 1, a target of 100": Run(
        demand, SGD, 0.01, batch_size=1, fault=Fault(410, corrupt=one_target(100))
    ),
    "rings, misaligned shard": Run(rings, AdamW, 0.005, fault=Fault(390, 5, misaligned)),
    "sums, misaligned shard": Run(sums, AdamW, 0.01, batch_size=64, fault=Fault(520, 3, misaligned)),
    "compressor, unscaled inputs": Run(compressor, Adam, 0.01, fault=Fault(280, corrupt=scaled(255, 255))),
    "flow, a target of 20": Run(flow, Adam, 0.003, fault=Fault(430, corrupt=one_target(20))),
    "visits, a count of 9999": Run(visits, Adam, 0.005, fault=Fault(260, corrupt=one_target(9999))),
    "steering, a return of -1e5": Run(
        steering, Adam, 0.003, batch_size=8, fault=Fault(210, corrupt=one_target(-1e5))
    ),
    "maze, a reward of 500": Run(maze, Adam, 0.003, fault=Fault(330, corrupt=one_target(500))),
    "demand, rate jump": Run(demand, Adam, 0.002, fault=Fault(310, 200, lr_factor=100)),
    "rings, rate jump": Run(rings, Momentum, 0.03, fault=Fault(360, 6, lr_factor=50)),
    "sums, rate jump": Run(sums, AdamW, 0.005, batch_size=64, fault=Fault(480, 3, lr_factor=100)),
    "compressor, rate jump": Run(compressor, SGD, 0.2, fault=Fault(250, 6, lr_factor=40)),
    "flow, rate jump": Run(flow, RMSprop, 0.001, fault=Fault(380, 10, lr_factor=30)),
    "compressor, Adam's state lost": Run(
        compressor, Adam, 0.05, schedule=warm_up(100), fault=Fault(420, change_state=lose_state)
    ),
    "flow, Adam's state lost": Run(
        flow, Adam, 0.02, schedule=warm_up(200), fault=Fault(450, change_state=lose_state)
    ),
    "a dormant sensor wakes under Adam": Run(late_domain, Adam, 0.01, fault=Fault(350)),
}
FAULTY = {
    name + suffix: replace(run, steps=run.fault.at + 150, clip=clip)
    for name, run in _FAULTY.items()
    for suffix, clip in (("", None), (", clipped", 1.0))
}
