"""How early the recorder warns of a divergence, and how often it warns of none.

    python benchmarks/divergence.py [--seeds N] [--first-seed S]

Every run is a model and a way of training it. A run counts as diverging if its loss or gradients
become NaN or Inf, whatever it was meant to do, and as healthy if it ends with a loss no worse than
twice its first. The few that do neither, finite but ruined, are counted apart.
"""

from __future__ import annotations

import argparse
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from whynan.diagnosis.divergence import reconsider
from whynan.recording.recorder import Recorder
from whynan.results.finding import Finding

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


@dataclass(frozen=True)
class Outcome:
    fate: str
    failed: int | None
    warned: int | None
    forecast: int | None
    diagnosed: bool
    spike: float
    """The highest loss after step 50, as a multiple of the median."""


def train(run: Run, seed: int) -> Outcome:
    torch.manual_seed(seed)
    model, batch_loss = TASKS[run.task]()
    if run.optimizer == "momentum":
        optimizer = torch.optim.SGD(model.parameters(), run.lr, momentum=0.9)
    else:
        optimizer = getattr(torch.optim, run.optimizer)(model.parameters(), run.lr)
    recorder, losses, failed = Recorder([model], on_alert=lambda alert: None), [], None
    for step in range(run.steps):
        warmth = min((step + 1) / run.warm_up, 1) if run.warm_up else 1
        optimizer.param_groups[0]["lr"] = run.lr * warmth * (run.burst if 150 <= step <= 155 else 1)
        if run.reset:
            optimizer.zero_grad()
        for _ in range(run.accumulate):
            loss = batch_loss(run.outlier if step in (100, 200, 201, 202) else 1.0) / run.accumulate
            recorder.before_backward([loss])
            loss.backward()
        if run.clip:
            nn.utils.clip_grad_norm_(model.parameters(), run.clip)
        reading = recorder.read(optimizer)
        if not (reading.gradients_finite and math.isfinite(reading.loss)):
            failed = step
            break
        recorder.keep()
        optimizer.step()
        losses.append(reading.loss)
    history = recorder.history()
    alert = next((alert for alert in history.alerts if alert.kind == "divergence"), None)
    # Had an overflow struck here, would it be put down to divergence?
    overflow = Finding(headline="", cause="overflow", step=history.steps)
    ruined = statistics.median(losses[-20:]) > 2 * abs(losses[0])
    later = [abs(loss) for loss in losses[50:]] or [1.0]
    return Outcome(
        fate="diverging" if failed is not None else "ruined" if ruined else "healthy",
        failed=failed,
        warned=alert and alert.step,
        forecast=alert and alert.steps_left,
        diagnosed=reconsider(overflow, history).cause == "divergence",
        spike=max(later) / max(statistics.median(later), 1e-12),
    )


def describe(outcome: Outcome) -> str:
    if outcome.fate == "diverging":
        text = f"fails at step {outcome.failed}, " + (
            "no warning"
            if outcome.warned is None
            else f"warned {outcome.failed - outcome.warned} before, forecast {outcome.forecast}"
        )
    else:
        text = f"{outcome.fate}, highest loss {outcome.spike:.2g} x median"
        text += "" if outcome.warned is None else f", WARNED at step {outcome.warned}"
    return text + (", called divergence" if outcome.diagnosed else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    outcomes = []
    for run in MEANT_TO_DIVERGE + MEANT_TO_BE_HEALTHY:
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            outcomes.append(outcome := train(run, seed))
            print(f"{run!s:<56} {describe(outcome)}", flush=True)
    print()
    for fate in ("diverging", "healthy", "ruined"):
        alike = [outcome for outcome in outcomes if outcome.fate == fate]
        warned = sum(outcome.warned is not None for outcome in alike)
        diagnosed = sum(outcome.diagnosed for outcome in alike)
        print(f"{fate}: {len(alike)} runs, {warned} warned, {diagnosed} called divergence")
    spiked = sum(outcome.fate == "healthy" and outcome.spike > 100 for outcome in outcomes)
    print(f"healthy runs with a loss over 100 times their median: {spiked}")
    if caught := [outcome for outcome in outcomes if outcome.failed and outcome.warned is not None]:
        leads = [outcome.failed - outcome.warned for outcome in caught]
        ratios = [outcome.forecast / lead for outcome, lead in zip(caught, leads, strict=True)]
        print(f"lead in steps: least {min(leads)}, median {statistics.median(leads):g}, most {max(leads)}")
        print(f"forecast within a factor of 2: {sum(0.5 <= ratio <= 2 for ratio in ratios)} of {len(ratios)}")


if __name__ == "__main__":
    main()
