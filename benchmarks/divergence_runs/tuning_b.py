"""Runs that were held out at first, and then used to set the score that counts as sustained."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import SGD, Adagrad, Adam, AdamW, NAdam, RMSprop

from divergence_runs.training import Momentum, Nesterov, Task, Training, fit, stack


def vae(size: float = 1.0) -> Task:
    model, mixing = nn.ModuleList([stack(12, 24, 6), stack(3, 24, 12)]), torch.randn(3, 12)

    def loss(step: int) -> Tensor:
        x = size * torch.randn(32, 3) @ mixing
        mean, spread = model[0](x).chunk(2, 1)
        spread = F.softplus(spread) + 1e-3
        error = (model[1](mean + spread * torch.randn(32, 3)) - x).square().sum(1)
        return (error + ((mean.square() + spread.square()) / 2 - spread.log()).sum(1)).mean()

    return model, loss


def language_model() -> Task:
    """A ReLU recurrence whose output layer is tied to its embedding."""
    model = nn.ModuleList([nn.Embedding(20, 16), nn.RNN(16, 16, nonlinearity="relu", batch_first=True)])

    def loss(step: int) -> Tensor:
        text = (torch.randint(20, (16, 1)) + torch.randint(1, 3, (16, 7)).cumsum(1)) % 20
        logits = model[1](model[0](text[:, :-1]))[0] @ model[0].weight.T
        return F.cross_entropy(logits.transpose(1, 2), text[:, 1:])

    return model, loss


def q_learning(discount: float, reward: float = 1.0) -> Task:
    """Targets that come from the network itself, so its values climb in good health too."""
    model = stack(6, 32, 3, activation=nn.ELU)
    target = copy.deepcopy(model).requires_grad_(False)

    def loss(step: int) -> Tensor:
        if step % 4 == 0:
            target.load_state_dict(model.state_dict())
        state, action = torch.randn(32, 6), torch.randint(3, (32, 1))
        future = target(0.9 * state + 0.4 * torch.randn(32, 6)).amax(1)
        returns = reward * (1 + state[:, 0] + torch.randn(32)) + discount * future
        return F.mse_loss(model(state).gather(1, action).squeeze(1), returns)

    return model, loss


def policy_gradient() -> Task:
    """Heavy-tailed rewards, and a loss that keeps changing its sign."""
    model = stack(5, 16, 4, activation=nn.Tanh)

    def loss(step: int) -> Tensor:
        policy = torch.distributions.Categorical(logits=model(state := torch.randn(8, 5)))
        action = policy.sample()
        reward = 10 * (action == state[:, :4].argmax(1)) + 5 * torch.empty(8).cauchy_()
        return -(policy.log_prob(action) * reward).mean()

    return model, loss


def graph_network() -> Task:
    """Neighbours are summed, not averaged."""
    model = nn.ModuleList([nn.Linear(8, 8) for _ in range(3)])
    edges, features = (torch.rand(40, 40) < 0.1).float() + torch.eye(40), torch.randn(40, 8)
    labels = (edges @ features).argmax(1)

    def loss(step: int) -> Tensor:
        x = features
        for layer in model:
            x = edges @ layer(F.softplus(x) - 0.7)
        return F.cross_entropy(x, labels)

    return model, loss


def denoiser(outlier: float = 1.0, dtype: torch.dtype = torch.float32) -> Task:
    model = nn.Sequential(nn.Conv1d(1, 8, 5, padding=2), nn.PReLU(), nn.Conv1d(8, 1, 5, padding=2)).to(dtype)

    def loss(step: int) -> Tensor:
        clean, noise = (torch.arange(24) / 3 + 6 * torch.rand(8, 1, 1)).sin(), torch.randn(8, 1, 24)
        noisy = (clean + torch.rand(8, 1, 1) * noise).to(dtype)
        return F.mse_loss(model(noisy * outlier if step == 120 else noisy), noise.to(dtype))

    return model, loss


def house_prices(price: float, mistyped: float = 1.0) -> Task:
    model, worth = stack(6, 24, 24, 1, activation=nn.Mish), torch.rand(6, 1)

    def loss(step: int) -> Tensor:
        prices = price * ((x := torch.randn(32, 6)) @ worth + 3)
        prices[0] *= mistyped if step == 150 else 1
        return F.mse_loss(model(x), prices)

    return model, loss


def poisson_equation() -> Task:
    """A physics-informed network, whose loss holds a second derivative."""
    model = stack(1, 16, 16, 1)

    def loss(step: int) -> Tensor:
        x = torch.rand(16, 1, requires_grad=True)
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        return (curvature + 10 * (3 * x).sin()).square().mean() + model(torch.eye(2, 1)).square().mean()

    return model, loss


def contrastive(normalise: bool, temperature: Callable[[int], float] = lambda step: 0.2) -> Task:
    model = stack(10, 24, 8)

    def loss(step: int) -> Tensor:
        views = model(torch.randn(24, 10) + 0.3 * torch.randn(2, 24, 10))
        a, b = F.normalize(views, dim=2) if normalise else views
        return F.cross_entropy(a @ b.T / temperature(step), torch.arange(24))

    return model, loss


def gated_autocast(dtype: torch.dtype) -> Task:
    model = nn.Sequential(nn.Linear(10, 32), nn.GLU(), nn.Linear(16, 3))

    def loss(step: int) -> Tensor:
        x = torch.randn(32, 10)
        with torch.autocast("cpu", dtype):
            output = model(x)
        return F.huber_loss(output.float(), 5 * x[:, :3] * x[:, 3:6], delta=20)

    return model, loss


def curriculum() -> Task:
    """The targets grow fivefold every 60 steps."""
    model = stack(4, 24, 2)
    return model, lambda step: F.mse_loss(model(x := torch.randn(32, 4)), 5 ** (step // 60) * x[:, :2])


def counts(outlier: float) -> Task:
    """A Poisson regression, whose exp overflows on one sample with large features."""
    model = stack(4, 16, 1)

    def loss(step: int) -> Tensor:
        events = torch.poisson((2 + (x := torch.randn(32, 4))[:, :1]).exp())
        return F.poisson_nll_loss(model(x * outlier if step == 90 else x), events)

    return model, loss


def restarts(step: int) -> float:
    return (1 + math.cos(math.pi * (step % 60) / 60)) / 2


def one_cycle(step: int) -> float:
    return max(1 - abs(step - 120) / 120, 0.01)


def gan(kind: Callable[..., torch.optim.Optimizer], lr: float, wasserstein: bool) -> Callable[[], Training]:
    def build() -> Training:
        generator, critic = model = nn.ModuleList([stack(4, 16, 2), stack(2, 16, 1)])
        optimizers = [kind(each.parameters(), lr=lr) for each in (critic, generator)]
        penalty = nn.Identity() if wasserstein else F.softplus

        def train_step(step: int, weigh: Callable[[Tensor], Tensor]) -> None:
            fake, real = generator(torch.randn(32, 4)), torch.randn(32, 2) + 4
            optimizers[0].zero_grad()
            weigh((penalty(critic(fake.detach())) + penalty(-critic(real))).mean()).backward()
            optimizers[0].step()
            optimizers[1].zero_grad()
            penalty(-critic(fake)).mean().backward()
            optimizers[1].step()

        return Training(model, optimizers, train_step, 300)

    return build


half_denoiser = partial(denoiser, dtype=torch.float16)

DIVERGING = {
    "VAE, momentum": fit(vae, Momentum, 0.05),
    "VAE, raw data": fit(partial(vae, 30), SGD, 0.003),
    "language model, Nesterov": fit(language_model, Nesterov, 5.0),
    "Q-learning, discount above 1": fit(partial(q_learning, 1.5), SGD, 0.03, steps=1000),
    "graph network, momentum": fit(graph_network, Momentum, 1.0),
    "denoiser, restarts too high": fit(denoiser, Momentum, 0.8, schedule=restarts),
    "float16 denoiser, SGD": fit(half_denoiser, SGD, 0.7),
    "house prices, SGD": fit(partial(house_prices, 100), SGD, 0.01),
    "Poisson equation, one cycle": fit(poisson_equation, Momentum, 0.1, schedule=one_cycle),
    "contrastive, unnormalised": fit(partial(contrastive, False), Momentum, 0.5),
    "float16 autocast, Nesterov": fit(partial(gated_autocast, torch.float16), Nesterov, 0.5),
    "bfloat16 autocast, rarely reset": fit(
        partial(gated_autocast, torch.bfloat16), SGD, 0.3, reset_every=100
    ),
    "float16 autocast, Adam": fit(partial(gated_autocast, torch.float16), Adam, 100),
    "curriculum, SGD": fit(curriculum, SGD, 0.05),
    "Wasserstein GAN, SGD": gan(Momentum, 0.05, wasserstein=True),
}

HEALTHY = {
    "VAE, Adam": fit(vae, Adam, 0.01),
    "VAE, raw data, Adam": fit(partial(vae, 30), Adam, 0.01),
    "language model, AdamW, one cycle": fit(language_model, AdamW, 0.05, schedule=one_cycle),
    "Q-learning, Adam": fit(partial(q_learning, 0.95), Adam, 0.01),
    "Q-learning, large rewards": fit(partial(q_learning, 0.99, 100), RMSprop, 0.03),
    "policy gradient, Adam": fit(policy_gradient, Adam, 0.02),
    "graph network, NAdam, restarts": fit(graph_network, NAdam, 0.05, schedule=restarts),
    "denoiser, restarts": fit(denoiser, Momentum, 0.1, schedule=restarts),
    "denoiser, a passing outlier": fit(partial(denoiser, 300), Adam, 0.01),
    "float16 denoiser, low rate": fit(half_denoiser, SGD, 0.1),
    "house prices, Adam": fit(partial(house_prices, 1e5), Adam, 0.1),
    "house prices, Adagrad": fit(partial(house_prices, 1e3), Adagrad, 1.0),
    "Poisson equation, Adam": fit(poisson_equation, Adam, 0.03),
    "contrastive, normalised": fit(partial(contrastive, True), Momentum, 0.5),
    "float16 autocast, AdamW": fit(partial(gated_autocast, torch.float16), AdamW, 0.03, schedule=one_cycle),
    "curriculum, Adam": fit(curriculum, Adam, 0.05),
    "GAN, Adam": gan(partial(Adam, betas=(0.5, 0.999)), 0.01, wasserstein=False),
}

OTHER_OVERFLOWS = {
    "denoiser, a corrupt batch": fit(partial(denoiser, 1e25), Adam, 0.01),
    "denoiser, an outlier and its update": fit(partial(denoiser, 1e7), SGD, 0.1),
    "float16 denoiser, a loud batch": fit(partial(half_denoiser, 3e3), SGD, 0.1),
    "house prices, a mistyped price": fit(partial(house_prices, 1e5, 1e16), Adam, 0.1),
    "counts, an outlier": fit(partial(counts, 300), Adam, 0.02),
    "contrastive, temperature cut to nothing": fit(
        partial(contrastive, False, lambda step: 0.2 if step < 200 else 1e-38), Adam, 0.01
    ),
}
"""Runs that train soundly until one batch or one setting makes them overflow."""
