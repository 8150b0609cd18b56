"""Runs that played no part in choosing the growth score or its constants.

Their rates were set by training them without whynan. If the score is ever tuned on their results,
they stop being held out, and new ones must take their place.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import ASGD, SGD, Adadelta, Adam, Adamax, AdamW, RAdam, RMSprop, Rprop

from divergence_runs.training import Momentum, Nesterov, Task, Training, fit, stack


def oscillator() -> Task:
    """A neural ODE, unrolled by Euler steps."""
    model = stack(2, 16, 2, activation=nn.Softplus)
    turn = torch.tensor([[math.cos(1.2), math.sin(1.2)], [-math.sin(1.2), math.cos(1.2)]])

    def loss(step: int) -> Tensor:
        state = start = torch.randn(32, 2)
        for _ in range(6):
            state = state + 0.2 * model(state)
        return F.mse_loss(state, start @ turn)

    return model, loss


def forecaster(level: float = 1.0, spike: float = 1.0) -> Task:
    """A stacked LSTM on series around `level`."""
    model = nn.ModuleList([nn.LSTM(1, 12, 2, batch_first=True), nn.Linear(12, 1)])

    def loss(step: int) -> Tensor:
        wave = (torch.arange(7.0)[:, None] / 2 + 6 * torch.rand(16, 1, 1)).sin()
        target = level * (2 + wave[:, -1]) * (spike if step == 170 else 1)
        return F.mse_loss(model[1](model[0](wave[:, :-1])[0][:, -1]), target)

    return model, loss


def experts(dtype: torch.dtype = torch.float32, outlier: float = 1.0) -> Task:
    model = nn.ModuleList([nn.Linear(6, 3), *(stack(6, 12, 2, activation=nn.GELU) for _ in range(3))]).to(
        dtype
    )

    def loss(step: int) -> Tensor:
        x = torch.randn(32, 6).to(dtype)
        seen = x * outlier if step == 77 else x
        outputs = torch.stack([expert(seen) for expert in model[1:]], 2)
        return F.mse_loss((outputs * model[0](seen).softmax(1)[:, None]).sum(2), x[:, :2] * x[:, 2:4].sign())

    return model, loss


def word_vectors() -> Task:
    """Skip-gram with negative sampling, and a summed loss."""
    model = nn.ModuleList([nn.Embedding(40, 8), nn.Embedding(40, 8)])

    def loss(step: int) -> Tensor:
        word, noise = torch.randint(40, (2, 64))
        centre, near = model[0](word), (word + torch.randint(1, 4, (64,))) % 40
        scores = torch.stack([(centre * model[1](near)).sum(1), -(centre * model[1](noise)).sum(1)])
        return -F.logsigmoid(scores).sum()

    return model, loss


def segmenter(norm: Callable[[], nn.Module] = nn.Identity) -> Task:
    down, up = nn.Conv2d(1, 6, 4, 2, 1), nn.ConvTranspose2d(6, 6, 4, 2, 1)
    model = nn.Sequential(down, norm(), nn.Hardswish(), up, nn.CELU(), nn.Conv2d(6, 1, 1))

    def loss(step: int) -> Tensor:
        mask = (F.interpolate(torch.randn(4, 1, 2, 2), size=8) > 0.8).float()
        logits = model(mask + torch.randn(4, 1, 8, 8))
        return F.binary_cross_entropy_with_logits(logits, mask, pos_weight=torch.tensor(10.0))

    return model, loss


def attention() -> Task:
    """Self-attention with no normalisation, on sets whose maximum is wanted."""
    model = nn.ModuleList(
        [nn.Linear(2, 12), nn.MultiheadAttention(12, 2, batch_first=True), nn.Linear(12, 2)]
    )

    def loss(step: int) -> Tensor:
        hidden = model[0](x := torch.randn(16, 5, 2))
        return F.smooth_l1_loss(model[2](hidden + model[1](hidden, hidden, hidden)[0]).mean(1), x.amax(1))

    return model, loss


def actor_critic(jackpot: float = 1.0) -> Task:
    """A Gaussian policy and a value head, with a rare reward of `jackpot`."""
    model = stack(4, 24, 2, activation=nn.LeakyReLU)

    def loss(step: int) -> Tensor:
        mean, value = model(state := torch.randn(16, 4)).unbind(1)
        action = mean.detach() + torch.randn(16)
        reward = jackpot * (torch.rand(16) < 0.004) - (action - state[:, 0]).abs()
        advantage = reward - value
        return ((action - mean).square() / 2 * advantage.detach() + advantage.square()).mean()

    return model, loss


def energy_model(penalty: float) -> Task:
    """Contrastive divergence, which has no lower bound unless the energies are penalised."""
    model = stack(2, 16, 16, 1)

    def loss(step: int) -> Tensor:
        data, noise = model(0.3 * torch.randn(32, 2) + 1), model(2 * torch.randn(32, 2))
        return (data - noise + penalty * (data.square() + noise.square())).mean()

    return model, loss


def conditional_vae(counts: float = 1.0) -> Task:
    """A VAE with the usual exp of a log-variance, and a KL weight that cycles."""
    model = nn.ModuleList([stack(10, 20, 4, activation=nn.ELU), stack(4, 20, 8, activation=nn.ELU)])
    templates = torch.rand(2, 8)

    def loss(step: int) -> Tensor:
        label = F.one_hot(torch.randint(2, (32,)), 2).float()
        x = counts * (label @ templates + 0.3 * torch.rand(32, 1))
        mean, log_variance = model[0](torch.cat([x, label], 1)).chunk(2, 1)
        code = mean + (log_variance / 2).exp() * torch.randn(32, 2)
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1).mean() / 2
        return F.mse_loss(model[1](torch.cat([code, label], 1)), x) * 8 + step % 100 / 100 * divergence

    return model, loss


def tensor_factors(dtype: torch.dtype = torch.float32) -> Task:
    """A noiseless CP decomposition, whose loss falls to rounding error."""
    model = nn.ParameterList(0.3 * torch.randn(6, 3).to(dtype) for _ in range(3))
    target = torch.einsum("ir,jr,kr->ijk", *torch.randn(3, 6, 3)).to(dtype)
    return model, lambda step: F.mse_loss(torch.einsum("ir,jr,kr->ijk", *model), target)


def changing_tasks(dtype: torch.dtype, outlier: float = 1.0) -> Task:
    """A classifier under autocast whose labels are permuted every 75 steps."""
    model = stack(8, 32, 32, 4, activation=nn.LeakyReLU)

    def loss(step: int) -> Tensor:
        x = torch.randn(32, 8)
        with torch.autocast("cpu", dtype):
            logits = model(x * outlier if step == 230 else x)
        return F.cross_entropy(logits.float(), (x[:, :4].argmax(1) + step // 75) % 4)

    return model, loss


def least_squares_gan(kind: Callable[..., torch.optim.Optimizer], lr: float) -> Callable[[], Training]:
    def build() -> Training:
        generator, critic = model = nn.ModuleList(stack(3, 20, n, activation=nn.ELU) for n in (3, 1))
        optimizers = [kind(each.parameters(), lr=lr) for each in (critic, generator)]

        def train_step(step: int, weigh: Callable[[Tensor], Tensor]) -> None:
            fake, real = generator(torch.randn(32, 3)), 3 * torch.rand(32, 3)
            optimizers[0].zero_grad()
            weigh((critic(fake.detach()).square() + (critic(real) - 1).square()).mean()).backward()
            optimizers[0].step()
            optimizers[1].zero_grad()
            (critic(fake) - 1).square().mean().backward()
            optimizers[1].step()

        return Training(model, optimizers, train_step, 300)

    return build


def warm_up(step: int) -> float:
    return min((step + 1) / 200, 1)


def triangles(step: int) -> float:
    return 0.02 + abs((step + 25) % 50 - 25) / 25


group_norm = partial(nn.GroupNorm, 2, 6)

DIVERGING = {
    "neural ODE, momentum": fit(oscillator, Momentum, 0.5),
    "LSTM forecaster, SGD": fit(forecaster, SGD, 2.0),
    "LSTM forecaster, warm-up too high": fit(partial(forecaster, 50), Nesterov, 1.0, schedule=warm_up),
    "experts, triangles too high": fit(experts, Momentum, 2.0, schedule=triangles),
    "float16 experts, momentum": fit(partial(experts, torch.float16), Momentum, 1.2),
    "word vectors, SGD": fit(word_vectors, SGD, 3.0),
    "segmenter, Nesterov": fit(segmenter, Nesterov, 3.0),
    "attention, ASGD": fit(attention, ASGD, 3.0),
    "attention, never reset": fit(attention, SGD, 0.05, reset_every=1000),
    "actor-critic, momentum": fit(actor_critic, Momentum, 0.3),
    "energy model, no penalty": fit(partial(energy_model, 0), SGD, 0.1),
    "conditional VAE, SGD": fit(conditional_vae, SGD, 0.5),
    "tensor factors, warm-up too high": fit(tensor_factors, SGD, 10, schedule=warm_up),
    "changing tasks, float16 autocast": fit(partial(changing_tasks, torch.float16), Momentum, 0.7),
    "least-squares GAN, SGD": least_squares_gan(SGD, 0.3),
}

HEALTHY = {
    "neural ODE, RAdam": fit(oscillator, RAdam, 0.05),
    "LSTM forecaster, large level": fit(partial(forecaster, 500), Adam, 0.5),
    "LSTM forecaster, a passing spike": fit(partial(forecaster, 1, 1e3), RMSprop, 0.01),
    "experts, triangles": fit(experts, AdamW, 0.1, schedule=triangles),
    "float16 experts, low rate": fit(partial(experts, torch.float16), Momentum, 0.1),
    "word vectors, Adadelta": fit(word_vectors, Adadelta, 5.0),
    "segmenter, group norm": fit(partial(segmenter, group_norm), Momentum, 0.1, schedule=warm_up),
    "attention, Adam at a high rate": fit(attention, Adam, 0.1),
    "actor-critic, jackpots": fit(partial(actor_critic, 300), Adam, 0.01),
    "energy model, penalised": fit(partial(energy_model, 0.01), Adamax, 0.03),
    "conditional VAE, Adam": fit(conditional_vae, Adam, 0.02),
    "conditional VAE, raw counts": fit(partial(conditional_vae, 30), Adam, 0.005),
    "tensor factors, Rprop": fit(tensor_factors, Rprop, 0.01),
    "tensor factors, RMSprop": fit(tensor_factors, RMSprop, 0.1),
    "changing tasks, bfloat16 autocast": fit(partial(changing_tasks, torch.bfloat16), Adam, 0.05),
    "least-squares GAN, RMSprop": least_squares_gan(RMSprop, 0.01),
}

OTHER_OVERFLOWS = {
    "LSTM forecaster, a fill value": fit(partial(forecaster, 500, 1e20), Adam, 0.5),
    "experts, an outlier and its update": fit(partial(experts, outlier=1e8), Momentum, 0.1),
    "float16 experts, an outlier": fit(partial(experts, torch.float16, 1e3), Momentum, 0.1),
    "changing tasks, an outlier": fit(partial(changing_tasks, torch.float16, 1e4), Adam, 0.05),
    "actor-critic, a corrupt reward": fit(partial(actor_critic, 1e25), Adam, 0.01),
}
"""Runs that train soundly until one batch makes them overflow."""
