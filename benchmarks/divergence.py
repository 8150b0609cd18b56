"""How often whynan diagnoses a divergence and warns of it, and how often it is wrong to.

    python benchmarks/divergence.py [--runs held-out|tuning-a|tuning-b] [--seeds N] [--first-seed S]

Each run is trained under `whynan.watch`, and has one of these fates:

    diverging       It fails on NaN or Inf, even if it was meant to be healthy.
    healthy         It was meant to be healthy, and stays finite.
    still finite    It was meant to diverge, and stays finite.
    other overflow  It was written to overflow for another reason, and does.

A run that stays finite gets one more step, whose loss is multiplied until it overflows. After a
healthy run it is wrong to call that overflow a divergence.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import statistics
from collections.abc import Callable
from dataclasses import dataclass

import torch
from divergence_runs import held_out, tuning_a, tuning_b
from divergence_runs.training import Training
from torch import Tensor

import whynan

SUITES = {"held-out": held_out, "tuning-a": tuning_a, "tuning-b": tuning_b}


@dataclass(frozen=True)
class Outcome:
    fate: str
    failed: int
    cause: str | None
    warned: int | None
    forecast: int | None


def overflowing(loss: Tensor) -> Tensor:
    return (loss.abs() + 1) * 1e30 * 1e30


def train(build: Callable[[], Training], seed: int, fates: tuple[str, str]) -> Outcome:
    """Train one run. `fates` has its fate if it fails, and its fate if it stays finite."""
    torch.manual_seed(seed)
    training = build()
    steps = whynan.watch(range(training.steps + 1), training.model, training.optimizers)
    with contextlib.redirect_stderr(io.StringIO()), contextlib.suppress(whynan.NonFiniteError):
        for step in steps:
            training.train_step(step, overflowing if step == training.steps else lambda loss: loss)
    history, fate = steps.history, fates[1] if step == training.steps else fates[0]
    alert = next((alert for alert in history.alerts if alert.kind == "divergence"), None)
    cause = steps.findings[0].cause
    return Outcome(fate, history.steps, cause, alert and alert.step, alert and alert.steps_left)


def describe(outcome: Outcome) -> str:
    text = f"{outcome.fate}: fails at step {outcome.failed} as {outcome.cause}"
    if outcome.warned is None:
        return text
    return f"{text}, warned {outcome.failed - outcome.warned} steps before, forecast {outcome.forecast}"


def summarise(outcomes: list[Outcome]) -> None:
    for fate in ("diverging", "healthy", "still finite", "other overflow"):
        alike = [outcome for outcome in outcomes if outcome.fate == fate]
        warned = sum(outcome.warned is not None for outcome in alike)
        diagnosed = sum(outcome.cause == "divergence" for outcome in alike)
        print(f"{fate}: {len(alike)} runs, {warned} warned, {diagnosed} called divergence")
    if caught := [each for each in outcomes if each.fate == "diverging" and each.warned is not None]:
        leads = [outcome.failed - outcome.warned for outcome in caught]
        ratios = [outcome.forecast / lead for outcome, lead in zip(caught, leads, strict=True)]
        print(f"lead in steps: least {min(leads)}, median {statistics.median(leads):g}, most {max(leads)}")
        print(f"forecast within a factor of 2: {sum(0.5 <= ratio <= 2 for ratio in ratios)} of {len(ratios)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", choices=SUITES, default="held-out")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    suite = SUITES[options.runs]
    groups = {
        ("diverging", "still finite"): suite.DIVERGING,
        ("diverging", "healthy"): suite.HEALTHY,
        ("other overflow", "healthy"): suite.OTHER_OVERFLOWS,
    }
    outcomes = []
    for fates, runs in groups.items():
        for name, build in runs.items():
            for seed in range(options.first_seed, options.first_seed + options.seeds):
                outcomes.append(outcome := train(build, seed, fates))
                print(f"{name:<56} {describe(outcome)}", flush=True)
    print()
    summarise(outcomes)


if __name__ == "__main__":
    main()
