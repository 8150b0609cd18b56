"""The runs on which the form of the growth score was chosen."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from divergence_runs.training import Training

Task = tuple[nn.Module, Callable[[float], Tensor]]
"""A model, and its loss on a fresh batch whose inputs are multiplied by the argument."""


def regression(model: nn.Module, *shape: int, loss=F.mse_loss, size: float = 1.0) -> Task:
    truth = size * torch.randn(math.prod(shape), 4) / math.prod(shape) ** 0.5

    def batch_loss(scale: float) -> Tensor:
        x = torch.randn(32, *shape)
        return loss(model(scale * x), x.flatten(1) @ truth)

    return model, batch_loss


def classification(model: nn.Module, *shape: int, noise: float = 1.5) -> Task:
    prototypes = torch.randn(4, *shape)

    def batch_loss(scale: float) -> Tensor:
        labels = torch.randint(4, (32,))
        return F.cross_entropy(model(scale * (prototypes[labels] + noise * torch.randn(32, *shape))), labels)

    return model, batch_loss


def mlp(depth: int, activation: Callable[[], nn.Module] = nn.LeakyReLU) -> nn.Module:
    hidden = [layer for _ in range(depth) for layer in (nn.Linear(32, 32), activation())]
    return nn.Sequential(*hidden, nn.Linear(32, 4))


def convnet(norm: Callable[[int], nn.Module] = nn.Identity) -> nn.Module:
    first, second = nn.Conv2d(2, 8, 3), nn.Conv2d(8, 8, 3)
    return nn.Sequential(
        first, norm(8), nn.LeakyReLU(), second, nn.LeakyReLU(), nn.Flatten(), nn.Linear(32, 4)
    )


class Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32)) for _ in range(3)
        )
        self.head = nn.Linear(32, 4)

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


class Sequence(nn.Module):
    def __init__(self, body: nn.Module) -> None:
        super().__init__()
        self.body, self.head = body, nn.Linear(16, 4)

    def forward(self, x: Tensor) -> Tensor:
        states = self.body(x)
        return self.head((states[0] if isinstance(states, tuple) else states)[:, -1])


def transformer() -> nn.Module:
    return Sequence(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=True))


def factorisation(start: float) -> Task:
    model = nn.ModuleDict({"users": nn.Embedding(30, 4), "films": nn.Embedding(30, 4)})
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=start)
    ratings = torch.randn(30, 4) @ torch.randn(4, 30)

    def batch_loss(scale: float) -> Tensor:
        user, film = torch.randint(30, (2, 128))
        return F.mse_loss((model["users"](user) * model["films"](film)).sum(1), scale * ratings[user, film])

    return model, batch_loss


def autoencoder() -> Task:
    model = nn.Sequential(nn.Linear(16, 6), nn.ELU(), nn.Linear(6, 16))
    mixing = torch.randn(4, 16)
    return model, lambda scale: F.mse_loss(model(x := scale * torch.randn(32, 4) @ mixing), x)


def gaussian() -> Task:
    """A likelihood, which passes through zero and goes on falling."""
    model = nn.Linear(8, 2)

    def batch_loss(scale: float) -> Tensor:
        mean, spread = model(x := scale * torch.randn(32, 8)).unbind(1)
        return F.gaussian_nll_loss(mean, x[:, 0], F.softplus(spread))

    return model, batch_loss


def critic() -> Task:
    """A loss that starts at zero and falls without bound, slowly."""
    model = mlp(1)
    return model, lambda scale: model(torch.randn(32, 32)).mean() - model(torch.randn(32, 32) + scale).mean()


TASKS: dict[str, Callable[[], Task]] = {
    "linear": lambda: regression(nn.Linear(32, 4), 32),
    "large targets": lambda: regression(mlp(1), 32, size=3000),
    "mlp": lambda: regression(mlp(2), 32),
    "mlp, summed L1": lambda: regression(mlp(1), 32, loss=nn.SmoothL1Loss(reduction="sum")),
    "deep classifier": lambda: classification(mlp(4), 32),
    "separable classifier": lambda: classification(mlp(2, nn.ReLU), 32, noise=0.3),
    "tanh classifier": lambda: classification(mlp(3, nn.Tanh), 32),
    "convnet": lambda: classification(convnet(), 2, 6, 6),
    "batch-norm convnet": lambda: classification(convnet(nn.BatchNorm2d), 2, 6, 6),
    "residual": lambda: regression(Residual(), 32),
    "transformer": lambda: regression(transformer(), 4, 16),
    "relu rnn": lambda: regression(Sequence(nn.RNN(4, 16, nonlinearity="relu", batch_first=True)), 8, 4),
    "gru": lambda: regression(Sequence(nn.GRU(4, 16, batch_first=True)), 6, 4),
    "lstm": lambda: classification(Sequence(nn.LSTM(4, 16, batch_first=True)), 6, 4),
    "factorisation": lambda: factorisation(1.0),
    "factorisation from near 0": lambda: factorisation(1e-5),
    "autoencoder": autoencoder,
    "gaussian": gaussian,
    "critic": critic,
}


@dataclass(frozen=True)
class Run:
    task: str
    optimizer: str
    lr: float
    steps: int = 400
    warm_up: int = 0
    clip: float | None = None
    accumulate: int = 1
    reset: bool = True
    outlier: float = 1.0
    """What the inputs are multiplied by in step 100, and in steps 200 to 202."""
    burst: float = 1.0
    """What the rate is multiplied by in steps 150 to 155."""

    def __str__(self) -> str:
        extras = [
            f"{name} {value:g}" if name != "reset" else "never reset"
            for name, value in list(vars(self).items())[4:]
            if value != getattr(Run, name)
        ]
        return ", ".join([self.task, f"{self.optimizer} {self.lr:g}", *extras])

    def build(self) -> Training:
        model, batch_loss = TASKS[self.task]()
        if self.optimizer == "momentum":
            optimizer = torch.optim.SGD(model.parameters(), self.lr, momentum=0.9)
        else:
            optimizer = getattr(torch.optim, self.optimizer)(model.parameters(), self.lr)

        def train_step(step: int, weigh: Callable[[Tensor], Tensor]) -> None:
            warmth = min((step + 1) / self.warm_up, 1) if self.warm_up else 1
            optimizer.param_groups[0]["lr"] = self.lr * warmth * (self.burst if 150 <= step <= 155 else 1)
            if self.reset:
                optimizer.zero_grad()
            for _ in range(self.accumulate):
                loss = batch_loss(self.outlier if step in (100, 200, 201, 202) else 1.0)
                weigh(loss / self.accumulate).backward()
            if self.clip:
                nn.utils.clip_grad_norm_(model.parameters(), self.clip)
            optimizer.step()

        return Training(model, [optimizer], train_step, self.steps)


MEANT_TO_DIVERGE = [
    Run("linear", "SGD", 2.5, steps=1500),
    Run("linear", "SGD", 20),
    Run("mlp", "SGD", 5),
    Run("mlp", "momentum", 2, warm_up=300),
    Run("mlp, summed L1", "momentum", 0.1),
    Run("mlp, summed L1", "momentum", 0.005, reset=False, steps=1500),
    Run("deep classifier", "momentum", 1.5),
    Run("convnet", "momentum", 2),
    Run("residual", "momentum", 0.6),
    Run("residual", "SGD", 0.02, reset=False, steps=1500),
    Run("transformer", "SGD", 2),
    Run("gru", "SGD", 8),
    Run("factorisation", "SGD", 15),
    Run("autoencoder", "momentum", 0.5, accumulate=2),
    Run("critic", "SGD", 0.1, steps=1500),
    Run("mlp", "momentum", 0.05, outlier=100),
]
MEANT_TO_BE_HEALTHY = [
    Run("linear", "SGD", 0.3),
    Run("linear", "SGD", 0.3, burst=15),
    Run("linear", "Adam", 0.01, outlier=1e4),
    Run("large targets", "Adam", 0.1),
    Run("mlp", "AdamW", 0.01, warm_up=200),
    Run("mlp", "momentum", 0.05, clip=1.0, outlier=1e3),
    Run("mlp", "RMSprop", 0.01),
    Run("mlp, summed L1", "momentum", 0.002, accumulate=4),
    Run("mlp, summed L1", "SGD", 0.005, burst=40),
    Run("deep classifier", "Adam", 0.03),
    Run("deep classifier", "Adam", 0.003, burst=100),
    Run("separable classifier", "Adam", 0.01, outlier=-30),
    Run("tanh classifier", "momentum", 0.1),
    Run("convnet", "Adam", 0.01, outlier=100),
    Run("batch-norm convnet", "momentum", 0.2, warm_up=100),
    Run("residual", "Adam", 0.003, burst=30),
    Run("residual", "AdamW", 0.003, warm_up=100, clip=1.0),
    Run("transformer", "AdamW", 0.01, warm_up=100, clip=1.0),
    Run("transformer", "Adam", 0.003, burst=50),
    Run("relu rnn", "Adam", 0.01, outlier=30),
    Run("gru", "RMSprop", 0.01, clip=0.5),
    Run("lstm", "Adam", 0.03),
    Run("factorisation", "SGD", 0.5),
    Run("factorisation from near 0", "SGD", 1.0),
    Run("autoencoder", "Adam", 0.03),
    Run("gaussian", "Adam", 0.03),
    Run("critic", "RMSprop", 0.001),
]


DIVERGING = {str(run): run.build for run in MEANT_TO_DIVERGE}
HEALTHY = {str(run): run.build for run in MEANT_TO_BE_HEALTHY}
OTHER_OVERFLOWS: dict[str, Callable[[], Training]] = {}
