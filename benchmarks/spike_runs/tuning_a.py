"""The runs on which the spike score and its constants were chosen."""

from __future__ import annotations

import copy
from collections import deque
from dataclasses import replace
from functools import partial

import torch
from divergence_runs import held_out, tuning_a
from divergence_runs.training import Momentum, stack
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, RMSprop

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


def regression(noise: float = 0.1, size: float = 1.0, loss=F.mse_loss) -> Task:
    model, x = stack(8, 32, 1), torch.randn(4000, 8)
    y = size * (x[:, :1] * x[:, 1:2].tanh() + x[:, 2:3] + noise * torch.randn(4000, 1))
    return model, sampler(x, y), lambda x, y: loss(model(x), y)


def exact() -> Task:
    """A linear problem with no noise, whose loss falls to rounding error."""
    model, x = nn.Linear(8, 1), torch.randn(1000, 8)
    return model, sampler(x, x.sum(1, keepdim=True)), lambda x, y: F.mse_loss(model(x), y)


def classifier(noise: float = 1.5, samples: int = 4000) -> Task:
    model, y = stack(16, 48, 48, 6, activation=nn.ReLU), torch.randint(6, (samples,))
    x = torch.randn(6, 16)[y] + noise * torch.randn(samples, 16)
    return model, sampler(x, y), lambda x, y: F.cross_entropy(model(x), y)


def likelihood(reduction: str = "mean") -> Task:
    """A Gaussian likelihood, which turns negative."""
    model, x = stack(4, 24, 2), torch.randn(4000, 4)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        mean, spread = model(x).unbind(1)
        return F.gaussian_nll_loss(mean, y, F.softplus(spread), reduction=reduction)

    return model, sampler(x, x[:, 0].sin() + 0.05 * torch.randn(4000)), loss


def language() -> Task:
    """A causal transformer on a Markov chain."""
    layer = nn.TransformerEncoderLayer(24, 2, 48, 0.0, batch_first=True, norm_first=True)
    model = nn.ModuleList([nn.Embedding(40, 24), layer, nn.Linear(24, 40)])
    chain, tokens = (3 * torch.randn(40, 40)).softmax(1), [torch.randint(40, (3000,))]
    for _ in range(8):
        tokens.append(chain[tokens[-1]].multinomial(1)[:, 0])
    text, mask = torch.stack(tokens, 1), nn.Transformer.generate_square_subsequent_mask(8)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(model[2](layer(model[0](x), mask)).transpose(1, 2), y)

    return model, sampler(text[:, :-1], text[:, 1:]), loss


def bandit(baseline: bool = False, tails: float = 0.0) -> Task:
    """REINFORCE on a contextual bandit, whose rewards may have log-normal noise."""
    model, payoffs = stack(6, 24, 4, activation=nn.Tanh), torch.randn(6, 4)

    def draw(size: int) -> Batch:
        x = torch.randn(size, 6)
        return x, (x @ payoffs + torch.randn(size, 4)) * (tails * torch.randn(size, 1)).exp()

    def loss(x: Tensor, rewards: Tensor) -> Tensor:
        logs = model(x).log_softmax(1)
        action = logs.exp().multinomial(1)
        reward = rewards.gather(1, action)
        return -(logs.gather(1, action) * (reward - baseline * reward.mean())).mean()

    return model, draw, loss


def corridor(length: int = 8, prize: float = 1.0, sync: int = 50, loss=F.mse_loss) -> Task:
    """DQN with a replay buffer and a target network, and one reward at the far end of a corridor."""
    model = stack(length, 32, 2, activation=nn.ReLU)
    target, memory, cells, place, count = copy.deepcopy(model), deque(maxlen=1000), torch.eye(length), 0, 0

    def draw(size: int) -> Batch:
        nonlocal place, count
        with torch.no_grad():
            for _ in range(2 if memory else 64):
                action = int(torch.randint(2, ()) if torch.rand(()) < 0.7 else model(cells[place]).argmax())
                after = max(place + 2 * action - 1, 0)
                memory.append((place, action, after))
                place = after % (length - 1)
            if (count := count + 1) % sync == 0:
                target.load_state_dict(model.state_dict())
            x = torch.tensor([memory[row] for row in torch.randint(len(memory), (size,)).tolist()])
            return x, torch.where(x[:, 2] == length - 1, prize, 0.95 * target(cells[x[:, 2]]).amax(1))

    return model, draw, lambda x, y: loss(model(cells[x[:, 0]]).gather(1, x[:, 1:2])[:, 0], y)


def ring() -> Batch:
    angle = torch.randint(8, (32, 1)) * torch.pi / 4
    return torch.randn(32, 4), 2 * torch.cat([angle.cos(), angle.sin()], 1) + 0.1 * torch.randn(32, 2)


def pair() -> tuple[nn.Module, nn.Module]:
    return stack(4, 32, 2, activation=nn.ReLU), stack(2, 32, 32, 1, activation=nn.LeakyReLU)


LOGISTIC = (
    lambda real, fake: (F.softplus(-real) + F.softplus(fake)).mean(),
    lambda fake: F.softplus(-fake).mean(),
)
HINGE = (lambda real, fake: (F.relu(1 - real) + F.relu(1 + fake)).mean(), lambda fake: -fake.mean())
separable, memorised = partial(classifier, 0.7), partial(classifier, 2.5, 300)

HEALTHY = {
    "regression, long": Run(regression, Adam, 0.003, steps=3000),
    "regression, warm-up": Run(regression, Momentum, 0.03, schedule=warm_up(200)),
    "regression, restarts": Run(regression, Adam, 0.02, steps=1000, schedule=restarts(250)),
    "regression, batch size 1": Run(regression, SGD, 0.01, steps=3000, batch_size=1),
    "regression, batch size 2": Run(regression, Adam, 0.003, steps=1500, batch_size=2),
    "regression, last batch of 2": Run(regression, Adam, 0.01, batch_size=64, last_batch=(60, 2)),
    "regression, large targets": Run(partial(regression, size=1000), Adam, 0.1),
    "regression, small targets": Run(partial(regression, size=0.01), Adam, 0.003),
    "regression, L1, clipped": Run(partial(regression, loss=F.l1_loss), Adam, 0.01, clip=0.1),
    "exact, SGD": Run(exact, SGD, 0.1),
    "exact, Adam": Run(exact, Adam, 0.05, steps=3000),
    "exact, RMSprop": Run(exact, RMSprop, 0.01, steps=1500),
    "classifier, restarts": Run(classifier, Momentum, 0.05, steps=1000, schedule=restarts(200)),
    "classifier, batch size 1": Run(classifier, Adam, 0.001, steps=2000, batch_size=1),
    "classifier, last batch of 3": Run(classifier, Adam, 0.003, batch_size=128, last_batch=(40, 3)),
    "separable, long": Run(separable, Adam, 0.003, steps=2500),
    "separable, batch size 1": Run(separable, SGD, 0.02, steps=2500, batch_size=1),
    "separable, batch size 8": Run(separable, Momentum, 0.01, steps=1500, batch_size=8),
    "memorised, restarts": Run(memorised, AdamW, 0.005, steps=1200, schedule=restarts(300)),
    "likelihood": Run(likelihood, Adam, 0.005, steps=1500),
    "likelihood, summed, last batch of 4": Run(partial(likelihood, "sum"), Adam, 0.003, last_batch=(280, 4)),
    "language, warm-up, clipped": Run(language, AdamW, 0.01, schedule=warm_up(100), clip=0.5),
    "REINFORCE": Run(bandit, Adam, 0.01, steps=1500, batch_size=8),
    "REINFORCE, batch size 1": Run(bandit, Adam, 0.003, steps=2000, batch_size=1),
    "REINFORCE, heavy tails": Run(partial(bandit, True, 1.0), Adam, 0.01, steps=1500, batch_size=16),
    "DQN": Run(corridor, Adam, 0.003, steps=1000),
    "DQN, rare reward": Run(partial(corridor, 14, loss=F.smooth_l1_loss), Adam, 0.001, steps=1500),
    "DQN, large reward": Run(partial(corridor, 6, 20, 200), RMSprop, 0.003, steps=1000, clip=10),
    "GAN, logistic": gan(pair, ring, LOGISTIC, partial(Adam, betas=(0.5, 0.999)), 0.002),
    "GAN, hinge": gan(pair, ring, HINGE, RMSprop, 0.001),
    **{
        name: held_out.HEALTHY[name]
        for name in (
            "neural ODE, RAdam",
            "LSTM forecaster, large level",
            "experts, triangles",
            "word vectors, Adadelta",
            "segmenter, group norm",
            "energy model, penalised",
            "conditional VAE, Adam",
            "tensor factors, Rprop",
            "least-squares GAN, RMSprop",
        )
    },
    **{str(run): run.build for run in tuning_a.MEANT_TO_BE_HEALTHY if run.outlier == run.burst == 1},
}

_FAULTY = {
    "a target of -9999": Run(regression, SGD, 0.02, fault=Fault(300, corrupt=one_target(-9999))),
    "a target of 30": Run(regression, Adam, 0.01, fault=Fault(300, corrupt=one_target(30))),
    "an early target of 999": Run(regression, Adam, 0.01, fault=Fault(25, corrupt=one_target(999))),
    "a target of 200, batch size 1": Run(
        regression, SGD, 0.01, batch_size=1, fault=Fault(300, corrupt=one_target(200))
    ),
    "an input of 1000": Run(regression, Momentum, 0.02, fault=Fault(250, corrupt=one_input(1000))),
    "large targets, in other units": Run(
        partial(regression, size=1000), Adam, 0.1, fault=Fault(350, 3, scaled(targets=10))
    ),
    "small targets, in other units": Run(
        partial(regression, size=0.01), Adam, 0.003, fault=Fault(350, 3, scaled(targets=100))
    ),
    "regression, misaligned shard": Run(regression, Adam, 0.01, fault=Fault(350, 10, misaligned)),
    "classifier, unscaled inputs": Run(classifier, Adam, 0.003, fault=Fault(200, corrupt=scaled(255))),
    "classifier, misaligned shard": Run(classifier, Momentum, 0.02, fault=Fault(300, 8, misaligned)),
    "language, misaligned shard": Run(language, AdamW, 0.01, fault=Fault(300, 4, misaligned)),
    "likelihood, a target of 5": Run(likelihood, Adam, 0.005, fault=Fault(350, corrupt=one_target(5))),
    "REINFORCE, rewards in other units": Run(
        bandit, Adam, 0.003, fault=Fault(150, corrupt=scaled(targets=1000))
    ),
    "DQN, a target of 100": Run(corridor, Adam, 0.003, fault=Fault(300, corrupt=one_target(100))),
    "regression, rate jump": Run(regression, Momentum, 0.03, fault=Fault(300, 10, lr_factor=50)),
    "classifier, rate jump": Run(classifier, Adam, 0.003, fault=Fault(300, 5, lr_factor=100)),
    "language, rate jump": Run(language, AdamW, 0.005, fault=Fault(300, 200, lr_factor=100)),
    "regression, Adam's state lost": Run(
        regression, Adam, 0.05, schedule=warm_up(100), fault=Fault(350, change_state=lose_state)
    ),
    "classifier, second moments underflow": Run(
        separable, Adam, 0.003, fault=Fault(350, change_state=round_second_moments)
    ),
    "language, second moments underflow": Run(
        language, AdamW, 0.005, fault=Fault(300, change_state=round_second_moments)
    ),
}
FAULTY = {
    name + suffix: replace(run, steps=run.fault.at + 150, clip=clip)
    for name, run in _FAULTY.items()
    for suffix, clip in (("", None), (", clipped", 1.0))
}
