"""How often whynan, Lightning's SpikeDetection and a rolling six-sigma rule find a spike, or warn of none.

    python benchmarks/spikes.py [--runs held-out|tuning-a|tuning-b|tuning-c] [--seeds N] [--first-seed S]

Each run is trained with plain torch, and all three are then given its losses and gradient norms, up to the
first that is not finite. A run has one of these fates, which no detector has a say in:

    healthy     It has no fault. Every warning is false.
    spiking     It has a fault, and within REACH steps the magnitude of its loss or gradient is over twice
                the highest of the 50 steps before. A warning in those steps has found it.
    no leap     It has a fault that does not show in that way.
"""

from __future__ import annotations

import argparse
import itertools
import math
import tempfile
import time
import timeit
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from divergence_runs.training import Training
from lightning.fabric import Fabric
from lightning.fabric.utilities.spike import SpikeDetection, TrainingSpikeException
from spike_runs import held_out, tuning_a, tuning_b, tuning_c
from torch import Tensor

from whynan.recording.spikes import SpikeDetector

SUITES = {"held-out": held_out, "tuning-a": tuning_a, "tuning-b": tuning_b, "tuning-c": tuning_c}
REACH = 20
SIGMA_WINDOW, SIGMA_START = 128, 32
Record = list[tuple[float | None, float]]
"""One optimizer's loss and gradient norm at each step."""


def train(build: Callable[[], Training], seed: int) -> list[Record]:
    torch.manual_seed(seed)
    training, losses = build(), []
    records = {optimizer: [] for optimizer in training.optimizers}

    def note_loss(loss: Tensor) -> Tensor:
        losses.append(loss.item())
        return loss

    def note_update(optimizer: torch.optim.Optimizer, *_: object) -> None:
        gradients = [
            p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None
        ]
        loss = sum(losses) / len(losses) if losses else None
        norm = torch.nn.utils.get_total_norm(gradients).item()
        if not math.isfinite((loss or 0) + norm):
            raise FloatingPointError
        records[optimizer].append((loss, norm))
        losses.clear()

    for optimizer in training.optimizers:
        optimizer.register_step_pre_hook(note_update)
    try:
        for step in range(training.steps):
            training.train_step(step, note_loss)
    except FloatingPointError:
        pass
    return list(records.values())


def whynan(record: Record) -> Iterator[int]:
    detector = SpikeDetector()
    return (step for step, values in enumerate(record) if (leap := detector.judge(*values)) and leap.is_new)


def lightning(record: Record) -> Iterator[int]:
    """It sees only the loss. Its exception would end the training; here the run goes on."""
    fabric = Fabric(accelerator="cpu", devices=1)
    with tempfile.TemporaryDirectory() as folder:
        detection = SpikeDetection(exclude_batches_path=folder)
        for step, (loss, _) in enumerate(record):
            try:
                if loss is not None:
                    detection.on_train_batch_end(fabric, torch.tensor(loss), None, step)
            except TrainingSpikeException:
                yield step


def six_sigma(record: Record) -> Iterator[int]:
    """Warn where the loss or the gradient's norm is six standard deviations above its rolling mean."""
    window = deque(maxlen=SIGMA_WINDOW)
    for step, (loss, norm) in enumerate(record):
        values = np.array([loss or 0.0, norm])
        if step >= SIGMA_START and (values > np.mean(window, 0) + 6 * np.std(window, 0)).any():
            yield step
        window.append(values)


DETECTORS = {"whynan": whynan, "Lightning": lightning, "six sigma": six_sigma}


@dataclass(frozen=True)
class Outcome:
    fate: str
    steps: int
    fault_at: int | None
    warnings: dict[str, list[int]]
    """By detector, the steps. Of a healthy run, only each optimizer's first is kept."""

    def is_found_by(self, detector: str) -> bool:
        return any(self.fault_at <= step < self.fault_at + REACH for step in self.warnings[detector])


def leaps(record: Record, at: int) -> bool:
    sizes = np.abs(np.array(record, dtype=float))
    before, after = sizes[max(at - 50, 0) : at], sizes[at : at + REACH]
    return len(after) > 0 and bool((after.max(0) > 2 * before.max(0)).any())


def judge(records: list[Record], fault_at: int | None) -> Outcome:
    fate = "healthy" if fault_at is None else "spiking" if leaps(records[0], fault_at) else "no leap"
    most = 1 if fault_at is None else None
    warnings = {
        name: [step for record in records for step in itertools.islice(detector(record), most)]
        for name, detector in DETECTORS.items()
    }
    return Outcome(fate, len(records[0]), fault_at, warnings)


def describe(outcome: Outcome) -> str:
    fault = "" if outcome.fault_at is None else f" at {outcome.fault_at}"
    warned = "".join(f"; {name} {steps[:3]}" for name, steps in outcome.warnings.items() if steps)
    return f"{outcome.fate}{fault}, {outcome.steps} steps{warned}"


def summarise(outcomes: list[Outcome]) -> None:
    healthy, spiking, hidden = (
        [outcome for outcome in outcomes if outcome.fate == fate]
        for fate in ("healthy", "spiking", "no leap")
    )
    rows = {
        "spiking runs found": (spiking, Outcome.is_found_by),
        "healthy runs warned": (healthy, lambda each, name: bool(each.warnings[name])),
        "faults with no leap found": (hidden, Outcome.is_found_by),
        "faulty runs warned too early": (
            spiking + hidden,
            lambda each, name: any(step < each.fault_at for step in each.warnings[name]),
        ),
        "spiking runs warned again": (
            spiking,
            lambda each, name: sum(step >= each.fault_at for step in each.warnings[name]) > 1,
        ),
    }
    print(f"{'':<30}{'of':>6}" + "".join(f"{name:>12}" for name in DETECTORS))
    for title, (runs, counts) in rows.items():
        cells = (sum(counts(each, name) for each in runs) for name in DETECTORS)
        print(f"{title:<30}{len(runs):>6}" + "".join(f"{cell:>12}" for cell in cells))
    print(f"The healthy runs have {sum(each.steps for each in healthy):,} steps.")


def time_healthy_steps() -> None:
    record = (1 + torch.rand(50_000, 2)).tolist()
    seconds = min(timeit.repeat(lambda: list(whynan(record)), timer=time.process_time, number=1, repeat=5))
    print(f"whynan takes {1e6 * seconds / len(record):.2f} microseconds of CPU time for a healthy step.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", choices=SUITES, default="held-out")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    suite = SUITES[options.runs]
    outcomes = []
    for name, build in (*suite.FAULTY.items(), *suite.HEALTHY.items()):
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            outcomes.append(judge(train(build, seed), build.fault.at if name in suite.FAULTY else None))
            print(f"{name:<52} {describe(outcomes[-1])}", flush=True)
    print()
    summarise(outcomes)
    time_healthy_steps()


if __name__ == "__main__":
    main()
