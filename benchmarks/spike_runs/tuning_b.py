"""Runs on which other constants for the spike score were tried, and none did better."""

from __future__ import annotations

import copy
from dataclasses import replace
from functools import partial

import torch
from divergence_runs.training import Momentum, Nesterov, stack
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import SGD, Adagrad, Adam, AdamW, NAdam, RMSprop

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
    round_second_moments,
    sampler,
    scaled,
    warm_up,
)


def prices(loss=F.mse_loss) -> Task:
    """Tabular regression with a skewed feature, and noise that grows with the target."""
    model, x = stack(10, 48, 24, 1, activation=nn.ReLU), torch.randn(5000, 10)
    x[:, 1] = (0.5 * x[:, 1]).exp()
    y = (x[:, :1].abs() + x[:, 1:2] + (x[:, 2:3] > 0)) * (1 + 0.1 * torch.randn(5000, 1))
    return model, sampler(x, y), lambda x, y: loss(model(x), y)


def pictures(noise: float = 2.0) -> Task:
    layers = nn.Conv2d(1, 8, 3, 2), nn.GroupNorm(2, 8), nn.GELU(), nn.Flatten(), nn.Linear(72, 10)
    model, y = nn.Sequential(*layers), torch.randint(10, (5000,))
    x = torch.randn(10, 1, 7, 7)[y] + noise * torch.randn(5000, 1, 7, 7)
    return model, sampler(x, y), lambda x, y: F.cross_entropy(model(x), y)


def characters() -> Task:
    """A GRU on sentences of made-up words."""
    model = nn.ModuleList([nn.Embedding(30, 16), nn.GRU(16, 32, batch_first=True), nn.Linear(32, 30)])
    text = torch.randint(30, (20, 4))[torch.randint(20, (3000, 3))].flatten(1)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(model[2](model[1](model[0](x))[0]).transpose(1, 2), y)

    return model, sampler(text[:, :-1], text[:, 1:]), loss


def denoiser() -> Task:
    """A diffusion model of a spiral."""
    model = stack(3, 48, 48, 2)

    def draw(size: int) -> Batch:
        angle, level, noise = 6 * torch.rand(size, 1), torch.rand(size, 1), torch.randn(size, 2)
        clean = angle / 3 * torch.cat([angle.cos(), angle.sin()], 1)
        return torch.cat([(1 - level).sqrt() * clean + level.sqrt() * noise, level], 1), noise

    return model, draw, lambda x, y: F.mse_loss(model(x), y)


def retrieval() -> Task:
    """A contrastive loss on two views of each sample."""
    model, x = nn.ModuleList([stack(12, 32, 8), stack(12, 32, 8)]), torch.randn(4000, 12)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        scores = F.normalize(model[0](x)) @ F.normalize(model[1](y)).T
        return F.cross_entropy(10 * scores, torch.arange(len(x)))

    return model, sampler(x, x.flip(1) + 0.3 * torch.randn(4000, 12)), loss


def mixture() -> Task:
    """A mixture density network, whose loss turns negative."""
    model, x = stack(2, 32, 6, activation=nn.Tanh), torch.randn(5000, 2)
    y = 0.3 * x[:, :1] * torch.randn(5000, 1).sign() + 0.03 * torch.randn(5000, 1)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        weight, mean, log_scale = model(x).chunk(3, 1)
        logs = weight.log_softmax(1) - log_scale - ((y - mean) / log_scale.exp()).square() / 2
        return -logs.logsumexp(1).mean()

    return model, sampler(x, y), loss


def distilled() -> Task:
    """A student that can match its teacher exactly, so that the loss falls toward 0."""
    model, teacher, x = nn.Linear(12, 5), nn.Linear(12, 5).requires_grad_(False), torch.randn(2000, 12)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        return F.kl_div(model(x).log_softmax(1), y.softmax(1), reduction="batchmean")

    return model, sampler(x, 4 * teacher(x)), loss


def clicks() -> Task:
    """Logistic regression on embeddings, with few positive labels."""
    model, x = nn.Sequential(nn.EmbeddingBag(200, 8), nn.Linear(8, 1)), torch.randint(200, (8000, 4))
    y = torch.bernoulli((torch.randn(200)[x].sum(1, keepdim=True) - 4).sigmoid())
    return model, sampler(x, y), lambda x, y: F.binary_cross_entropy_with_logits(model(x), y)


def push(state: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    """Push carts that balance poles, and return their next states and whether each has fallen."""
    _, speed, angle, spin = state.unbind(1)
    force = (20.0 * action - 10 + 0.05 * spin.square() * angle.sin()) / 1.1
    torque = (9.8 * angle.sin() - angle.cos() * force) / (2 / 3 - angle.cos().square() / 22)
    state = state + 0.04 * torch.stack([speed, force - torque * angle.cos() / 22, spin, torque], 1)
    return state, (state[:, 0].abs() > 2.4) | (state[:, 2].abs() > 0.21)


def pole_policy(is_centred: bool) -> Task:
    """REINFORCE on whole episodes, summed over their steps."""
    model = stack(4, 16, 1, activation=nn.Tanh)

    @torch.no_grad()
    def draw(size: int) -> Batch:
        state, alive, seen, rewards = 0.05 * torch.randn(size, 4), torch.ones(size), [], []
        while alive.any() and len(seen) < 30:
            action = torch.bernoulli(model(state)[:, 0].sigmoid())
            seen.append(torch.cat([state, action[:, None]], 1))
            rewards.append(alive)
            state, fallen = push(state, action)
            alive = alive * ~fallen
        returns = torch.stack(rewards).flip(0).cumsum(0).flip(0)
        return torch.stack(seen)[returns > 0], returns[returns > 0]

    def loss(x: Tensor, returns: Tensor) -> Tensor:
        surprise = F.binary_cross_entropy_with_logits(model(x[:, :4])[:, 0], x[:, 4], reduction="none")
        return (surprise * (returns - is_centred * returns.mean())).sum() / 10

    return model, draw, loss


def pole_values(loss=F.mse_loss, sync: int = 100) -> Task:
    """DQN on four carts, with a replay buffer and a target network."""
    model = stack(4, 48, 2, activation=nn.ReLU)
    target, memory, state, count = copy.deepcopy(model), torch.empty(0, 10), 0.05 * torch.randn(4, 4), 0

    @torch.no_grad()
    def draw(size: int) -> Batch:
        nonlocal memory, state, count
        action = torch.where(torch.rand(4) < 0.2, torch.randint(2, (4,)), model(state).argmax(1))
        after, fallen = push(state, action)
        memory = torch.cat([memory[-2000:], torch.cat([state, action[:, None], fallen[:, None], after], 1)])
        state = torch.where(fallen[:, None], 0.05 * torch.randn(4, 4), after)
        if (count := count + 1) % sync == 0:
            target.load_state_dict(model.state_dict())
        x = memory[torch.randint(len(memory), (size,))]
        return x[:, :5], 1 + 0.98 * (1 - x[:, 5]) * target(x[:, 6:]).amax(1)

    return model, draw, lambda x, y: loss(model(x[:, :4]).gather(1, x[:, 4:].long())[:, 0], y)


def dormant(wakes: int = 400) -> Task:
    """Some inputs are nearly zero for long, while Adam takes steps of the usual size on their weights."""
    model, count = stack(12, 32, 1), 0

    def draw(size: int) -> Batch:
        nonlocal count
        x, count = torch.randn(size, 12), count + 1
        x[:, 4:] *= 1 if count > wakes else 1e-4
        return x, x[:, :1].sin() + x[:, 1:2] + 0.1 * torch.randn(size, 1)

    return model, draw, lambda x, y: F.mse_loss(model(x), y)


def moons() -> Batch:
    angle, side = torch.pi * torch.rand(48, 1), torch.randn(48, 1).sign()
    return torch.randn(48, 3), side * torch.cat([angle.cos() + 0.5, angle.sin() - 0.2], 1)


def adversaries(is_bounded: bool = False) -> tuple[nn.Module, nn.Module]:
    critic = stack(2, 24, 24, 1, activation=nn.ReLU)
    for layer in critic[::2] if is_bounded else ():
        nn.utils.spectral_norm(layer)
    return stack(3, 24, 24, 2, activation=nn.ELU), critic


def random_tokens(x: Tensor, y: Tensor) -> Batch:
    return torch.randint_like(x, 30), torch.randint_like(y, 30)


MINIMAX = (
    lambda real, fake: -(F.logsigmoid(real) + F.logsigmoid(-fake)).mean(),
    lambda fake: -F.logsigmoid(fake).mean(),
)
WASSERSTEIN = (lambda real, fake: fake.mean() - real.mean(), lambda fake: -fake.mean())
huber_prices, clear_pictures = partial(prices, F.huber_loss), partial(pictures, 0.8)

HEALTHY = {
    "prices, long": Run(prices, AdamW, 0.002, steps=4000),
    "prices, warm-up": Run(prices, Nesterov, 0.005, steps=800, schedule=warm_up(300)),
    "prices, restarts": Run(prices, NAdam, 0.01, steps=1200, schedule=restarts(400)),
    "prices, batch size 1": Run(prices, Adam, 0.001, steps=2500, batch_size=1),
    "prices, last batch of 5": Run(prices, Adam, 0.003, steps=800, batch_size=96, last_batch=(53, 5)),
    "prices, Huber, clipped": Run(huber_prices, Momentum, 0.03, steps=800, clip=0.25),
    "pictures, restarts": Run(pictures, Momentum, 0.05, steps=900, schedule=restarts(150)),
    "pictures, batch size 1": Run(pictures, SGD, 0.005, steps=2000, batch_size=1),
    "pictures, last batch of 1": Run(pictures, AdamW, 0.003, batch_size=64, last_batch=(79, 1)),
    "clear pictures, converging": Run(clear_pictures, Adam, 0.003, steps=2000, batch_size=16),
    "characters, warm-up, clipped": Run(characters, AdamW, 0.02, schedule=warm_up(60), clip=0.25),
    "characters, restarts": Run(characters, Adam, 0.02, batch_size=8, schedule=restarts(200)),
    "denoiser": Run(denoiser, Adam, 0.003, steps=2000, batch_size=16),
    "denoiser, batch size 1, clipped": Run(denoiser, AdamW, 0.001, steps=1500, batch_size=1, clip=1.0),
    "retrieval, warm-up": Run(retrieval, AdamW, 0.005, steps=800, schedule=warm_up(100)),
    "retrieval, last batch of 7": Run(retrieval, Adam, 0.003, batch_size=64, last_batch=(63, 7)),
    "mixture": Run(mixture, Adam, 0.003, steps=1500, batch_size=64),
    "mixture, restarts, clipped": Run(mixture, Adam, 0.01, steps=1200, schedule=restarts(300), clip=5.0),
    "distilled, momentum": Run(distilled, Momentum, 0.3, steps=1000),
    "distilled, Adam": Run(distilled, Adam, 0.02, steps=2500),
    "clicks": Run(clicks, Adagrad, 0.1, steps=1500),
    "clicks, batch size 4": Run(clicks, Adam, 0.01, steps=2000, batch_size=4),
    "pole, REINFORCE on one episode": Run(partial(pole_policy, False), Adam, 0.01, steps=400, batch_size=1),
    "pole, centred REINFORCE": Run(partial(pole_policy, True), RMSprop, 0.003, steps=400, batch_size=4),
    "pole, DQN": Run(pole_values, Adam, 0.002, steps=1500),
    "pole, DQN, Huber, clipped": Run(
        partial(pole_values, F.huber_loss, 25), RMSprop, 0.001, steps=1500, clip=1.0
    ),
    "GAN, minimax": gan(adversaries, moons, MINIMAX, partial(Adam, betas=(0.5, 0.99)), 0.001),
    "GAN, Wasserstein": gan(partial(adversaries, True), moons, WASSERSTEIN, RMSprop, 0.0005),
}

_FAULTY = {
    "prices, a target of 99999": Run(prices, Adam, 0.003, fault=Fault(420, corrupt=one_target(99999))),
    "prices, a target in cents": Run(prices, SGD, 0.02, fault=Fault(130, corrupt=one_target(250))),
    "prices, an input of -999": Run(prices, AdamW, 0.003, fault=Fault(270, corrupt=one_input(-999))),
    "prices, Huber, a shard in other units": Run(
        huber_prices, Adam, 0.003, fault=Fault(310, 12, scaled(targets=3.3))
    ),
    "prices, batch size 2, a target of -500": Run(
        prices, Adam, 0.001, batch_size=2, fault=Fault(500, corrupt=one_target(-500))
    ),
    "pictures, misaligned shard": Run(partial(pictures, 1.3), AdamW, 0.003, fault=Fault(380, 6, misaligned)),
    "characters, a shard of noise": Run(characters, AdamW, 0.01, fault=Fault(260, 3, random_tokens)),
    "denoiser, unscaled inputs": Run(denoiser, Adam, 0.003, fault=Fault(330, corrupt=scaled(127))),
    "retrieval, misaligned pairs": Run(retrieval, Adam, 0.003, fault=Fault(290, 2, misaligned)),
    "mixture, a target of 10": Run(mixture, Adam, 0.003, fault=Fault(450, corrupt=one_target(10))),
    "distilled, unscaled inputs": Run(distilled, Momentum, 0.1, fault=Fault(240, corrupt=scaled(20))),
    "pole, DQN, a reward of 1000": Run(pole_values, Adam, 0.002, fault=Fault(370, corrupt=one_target(1000))),
    "prices, rate jump": Run(prices, Adam, 0.003, fault=Fault(350, 200, lr_factor=100)),
    "pictures, rate jump": Run(pictures, Momentum, 0.03, fault=Fault(280, 8, lr_factor=100)),
    "characters, rate jump": Run(characters, Adam, 0.01, fault=Fault(240, 4, lr_factor=50)),
    "denoiser, rate jump": Run(denoiser, RMSprop, 0.002, fault=Fault(300, 20, lr_factor=30)),
    "prices, Adam's state lost": Run(
        prices, Adam, 0.03, schedule=warm_up(150), fault=Fault(400, change_state=lose_state)
    ),
    "retrieval, second moments underflow": Run(
        retrieval, Adam, 0.003, fault=Fault(320, change_state=round_second_moments)
    ),
    "denoiser, second moments underflow": Run(
        denoiser, Adam, 0.003, fault=Fault(360, change_state=round_second_moments)
    ),
    "dormant inputs wake under Adam": Run(dormant, Adam, 0.02, fault=Fault(400)),
}
FAULTY = {
    name + suffix: replace(run, steps=run.fault.at + 150, clip=clip)
    for name, run in _FAULTY.items()
    for suffix, clip in (("", None), (", clipped", 0.5))
}
