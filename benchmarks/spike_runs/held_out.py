"""Runs that were written after the spike score and its constants were fixed.

If the score is ever tuned on their results, they stop being held out, and new ones must take their place.
"""

from __future__ import annotations

import copy
from dataclasses import replace
from functools import partial

import torch
from divergence_runs.training import Momentum, Nesterov, stack
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, NAdam, RMSprop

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


def arm(loss=F.mse_loss) -> Task:
    """The position of a jointed arm's tip, from its angles."""
    model, x = stack(3, 48, 2, activation=nn.Mish), 0.7 * torch.randn(5000, 3)
    y = torch.stack([x.cumsum(1).cos().sum(1), x.cumsum(1).sin().sum(1)], 1) + 0.1 * torch.randn(5000, 2)
    return model, sampler(x, y), lambda x, y: loss(model(x), y)


def tones(noise: float = 1.2) -> Task:
    """A convolutional classifier of noisy tones."""
    model = nn.Sequential(nn.Conv1d(1, 6, 5, 3), nn.ReLU(), nn.Flatten(), nn.Linear(42, 5))
    y = torch.randint(5, (6000,))
    x = (0.4 * (y[:, None, None] + 1) * torch.arange(24)).sin() + noise * torch.randn(6000, 1, 24)
    return model, sampler(x, y), lambda x, y: F.cross_entropy(model(x), y)


def bigrams() -> Task:
    """A language model in which each token has a few likely successors."""
    model, x = (
        nn.Sequential(nn.Embedding(60, 20), nn.LayerNorm(20), nn.Linear(20, 60)),
        torch.randint(60, (9000,)),
    )
    y = (4 * torch.randn(60, 60)).softmax(1)[x].multinomial(1)[:, 0]
    return model, sampler(x, y), lambda x, y: F.cross_entropy(model(x), y)


def tags() -> Task:
    """Several labels for each sample, with a summed loss."""
    model, x = stack(10, 32, 8, activation=nn.ReLU), torch.randn(5000, 10)
    y = (x @ torch.randn(10, 8) + torch.randn(5000, 8) > 2).float()
    return model, sampler(x, y), lambda x, y: F.binary_cross_entropy_with_logits(model(x), y, reduction="sum")


def filter_taps() -> Task:
    """A filter that can be recovered exactly, so that the loss falls to rounding error."""
    model, x = nn.Linear(16, 2, bias=False), torch.randn(2000, 16)
    return model, sampler(x, x @ torch.randn(16, 2) / 4), lambda x, y: F.mse_loss(model(x), y)


def laplace() -> Task:
    """A Laplace likelihood with a learned scale, which turns negative."""
    model, x = stack(3, 32, 2, activation=nn.ELU), torch.randn(5000, 3)

    def loss(x: Tensor, y: Tensor) -> Tensor:
        centre, log_scale = model(x).unbind(1)
        return ((y - centre).abs() / log_scale.exp() + log_scale).mean()

    return model, sampler(x, x[:, 0].tanh() - x[:, 1] / 2 + 0.05 * torch.randn(5000)), loss


def guessing(baseline: float = 0.0) -> Task:
    """REINFORCE with a reward of 1 for the right one of eight actions, and an entropy bonus."""
    model, x = stack(8, 32, 8, activation=nn.Tanh), torch.randn(5000, 8)

    def loss(x: Tensor, payoffs: Tensor) -> Tensor:
        logs = model(x).log_softmax(1)
        action = logs.exp().multinomial(1)
        gain = logs.gather(1, action) * (payoffs.gather(1, action) - baseline)
        return 0.01 * (logs.exp() * logs).sum(1).mean() - gain.mean()

    return model, sampler(x, F.one_hot(x.argmax(1)).float()), loss


def drift(sync: int = 60, loss=F.mse_loss) -> Task:
    """TD learning of the value of a drifting point, with noisy rewards and a target network."""
    model = stack(3, 32, 1, activation=nn.ReLU)
    target, count = copy.deepcopy(model), 0

    @torch.no_grad()
    def draw(size: int) -> Batch:
        nonlocal count
        if (count := count + 1) % sync == 0:
            target.load_state_dict(model.state_dict())
        x = torch.randn(size, 3)
        reward = torch.randn(size, 1) - x[:, :1].square()
        return x, reward + 0.95 * target(0.9 * x + 0.4 * torch.randn(size, 3))

    return model, draw, lambda x, y: loss(model(x), y)


def idle_channels(wake: int = 380) -> Task:
    """Half the inputs are nearly zero for long, while Adam takes steps of the usual size on their weights."""
    model, count = stack(16, 32, 1, activation=nn.GELU), 0

    def draw(size: int) -> Batch:
        nonlocal count
        x, count = torch.randn(size, 16), count + 1
        x[:, 8:] *= 1 if count > wake else 1e-5
        return x, x[:, :8].mean(1, keepdim=True).abs() + 0.1 * torch.randn(size, 1)

    return model, draw, lambda x, y: F.mse_loss(model(x), y)


def wave() -> Batch:
    along = 4 * torch.rand(32, 1) - 2
    return torch.randn(32, 5), torch.cat([along, (2 * along).sin() + 0.1 * torch.randn(32, 1)], 1)


def players() -> tuple[nn.Module, nn.Module]:
    return stack(5, 32, 32, 2, activation=nn.ReLU), stack(2, 48, 1, activation=nn.LeakyReLU)


LOGISTIC = (
    lambda real, fake: (F.softplus(-real) + F.softplus(fake)).mean(),
    lambda fake: F.softplus(-fake).mean(),
)
HINGE = (lambda real, fake: (F.relu(1 - real) + F.relu(1 + fake)).mean(), lambda fake: -fake.mean())
smooth_arm, clear_tones = partial(arm, F.smooth_l1_loss), partial(tones, 0.5)

HEALTHY = {
    "arm, long": Run(arm, AdamW, 0.003, steps=2500),
    "arm, warm-up": Run(arm, Nesterov, 0.02, schedule=warm_up(200)),
    "arm, restarts": Run(arm, Adam, 0.01, steps=900, schedule=restarts(300)),
    "arm, batch size 1": Run(arm, SGD, 0.01, steps=1500, batch_size=1),
    "arm, last batch of 2": Run(arm, NAdam, 0.003, batch_size=64, last_batch=(79, 2)),
    "arm, smooth L1, clipped": Run(smooth_arm, Momentum, 0.05, clip=0.2),
    "tones, restarts": Run(tones, Momentum, 0.03, steps=800, schedule=restarts(200)),
    "tones, batch size 1": Run(tones, Adam, 0.001, steps=1500, batch_size=1),
    "tones, last batch of 3": Run(tones, AdamW, 0.005, batch_size=64, last_batch=(94, 3)),
    "clear tones, converging": Run(clear_tones, Adam, 0.005, steps=1500),
    "bigrams, warm-up, clipped": Run(bigrams, AdamW, 0.02, schedule=warm_up(80), clip=0.5),
    "bigrams, restarts": Run(bigrams, Adam, 0.02, steps=800, batch_size=64, schedule=restarts(250)),
    "tags, last batch of 8": Run(tags, Adam, 0.005, batch_size=64, last_batch=(79, 8)),
    "filter, momentum": Run(filter_taps, Momentum, 0.05),
    "filter, Adam": Run(filter_taps, Adam, 0.02, steps=2000),
    "laplace": Run(laplace, Adam, 0.003, steps=1200),
    "laplace, restarts, clipped": Run(laplace, AdamW, 0.005, steps=900, schedule=restarts(300), clip=1.0),
    "guessing": Run(guessing, Adam, 0.01, steps=1000, batch_size=16),
    "guessing, batch size 1": Run(guessing, Adam, 0.003, steps=1500, batch_size=1),
    "guessing, baseline": Run(partial(guessing, 0.5), RMSprop, 0.003, steps=800, batch_size=8),
    "drift": Run(drift, Adam, 0.005, steps=1000),
    "drift, batch size 1": Run(drift, SGD, 0.003, steps=1200, batch_size=1),
    "drift, Huber, clipped": Run(partial(drift, 200, F.huber_loss), RMSprop, 0.003, steps=900, clip=1.0),
    "GAN, logistic": gan(players, wave, LOGISTIC, partial(Adam, betas=(0.5, 0.999)), 0.001, 600),
    "GAN, hinge": gan(players, wave, HINGE, partial(Adam, betas=(0.0, 0.9)), 0.002, 600),
}

_FAULTY = {
    "arm, a target of 65535": Run(arm, Adam, 0.005, fault=Fault(40, corrupt=one_target(65535))),
    "arm, a target of -50": Run(arm, Momentum, 0.02, fault=Fault(220, corrupt=one_target(-50))),
    "arm, a shard in degrees": Run(smooth_arm, AdamW, 0.005, fault=Fault(270, 10, scaled(57.3))),
    "tones, an input of 32767": Run(tones, Adam, 0.003, fault=Fault(150, corrupt=one_input(32767))),
    "tones, misaligned shard": Run(partial(tones, 0.9), Adam, 0.005, fault=Fault(330, 5, misaligned)),
    "bigrams, misaligned shard": Run(bigrams, AdamW, 0.02, batch_size=128, fault=Fault(300, 4, misaligned)),
    "tags, labels of 255": Run(tags, Adam, 0.005, fault=Fault(240, corrupt=scaled(targets=255))),
    "laplace, a target of 999": Run(laplace, Adam, 0.003, fault=Fault(310, corrupt=one_target(999))),
    "guessing, rewards of 1000": Run(guessing, Adam, 0.005, fault=Fault(200, corrupt=scaled(targets=1000))),
    "drift, a reward of -9999": Run(drift, Adam, 0.005, fault=Fault(260, corrupt=one_target(-9999))),
    "arm, rate jump": Run(arm, Adam, 0.005, fault=Fault(290, 200, lr_factor=100)),
    "tones, rate jump": Run(tones, Momentum, 0.02, fault=Fault(250, 8, lr_factor=100)),
    "bigrams, rate jump": Run(bigrams, AdamW, 0.01, batch_size=128, fault=Fault(280, 4, lr_factor=100)),
    "filter, rate jump": Run(filter_taps, SGD, 0.02, fault=Fault(180, 10, lr_factor=100)),
    "arm, Adam's state lost": Run(
        arm, Adam, 0.05, schedule=warm_up(100), fault=Fault(350, change_state=lose_state)
    ),
    "idle channels wake under Adam": Run(idle_channels, Adam, 0.01, fault=Fault(380)),
}
FAULTY = {
    name + suffix: replace(run, steps=run.fault.at + 120, clip=clip)
    for name, run in _FAULTY.items()
    for suffix, clip in (("", None), (", clipped", 1.0))
}
