"""What `guard` and `watch` cost a healthy run: time, memory over a long run, and any change in its results.

    python benchmarks/watching.py [WORKLOAD or memory ...] [--rounds N] [--steps N] [--device cuda]

The recorder is always on. A round is 16 steps, so that each holds one of the steps sampled in full.
"""

from __future__ import annotations

import argparse
import gc
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from timing import ratios, timed
from torch import nn
from workloads import WORKLOADS, Workload

import whynan
from whynan.recording.track import EVERY


def plain(workload: Workload, steps: int) -> Callable[[], None]:
    return _loop(workload.step, [workload.batch] * steps)


def guarded(workload: Workload, steps: int) -> Callable[[], None]:
    return _loop(whynan.guard(workload.model, workload.optimizer)(workload.step), [workload.batch] * steps)


def watched(workload: Workload, steps: int) -> Callable[[], None]:
    return _loop(workload.step, whynan.watch([workload.batch] * steps, workload.model, workload.optimizer))


def _loop(step: Callable[..., object], batches: Iterable[object]) -> Callable[[], None]:
    def epoch() -> None:
        for batch in batches:
            step(batch)

    return epoch


WAYS = {"plain": plain, "plain again": plain, "guard": guarded, "watch": watched}


def build(make: Callable[[], Workload], device: str) -> Workload:
    torch.manual_seed(0)
    workload = make()
    workload.model.to(device)
    workload.batch = (workload.batch[0].to(device), workload.batch[1].to(device))
    return workload


def compare_times(makers: list[Callable[[], Workload]], rounds: int, device: str) -> None:
    print(f"{'':<16}" + "".join(f"{name:>13}" for name in list(WAYS)[1:]) + "   weights and buffers")
    for make in makers:
        workloads = {name: build(make, device) for name in WAYS}
        epochs = {name: WAYS[name](workload, EVERY) for name, workload in workloads.items()}
        found = ratios({name: lambda e=epoch: timed(e, 1, device) for name, epoch in epochs.items()}, rounds)
        expected, *others = (workload.model.state_dict() for workload in workloads.values())
        same = all(torch.equal(state[key], expected[key]) for state in others for key in expected)
        figures = "".join(f"{ratio:>13.3f}" for ratio in list(found.values())[1:])
        print(f"{make.__name__:<16}{figures}   {'bit-identical' if same else 'DIFFERENT'}", flush=True)


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def follow_memory(steps: int) -> None:
    model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4))
    batch = torch.randn(32, 16), torch.randint(4, (32,))
    workload = Workload(model, torch.optim.AdamW(model.parameters(), lr=1e-4), batch)
    epoch = watched(workload, steps // 5)
    print(f"{'steps':>9}{'resident MiB':>15}{'Python blocks':>15}{'ms per step':>13}")
    for part in range(1, 6):
        seconds = timed(epoch, 1) / (steps // 5)
        gc.collect()
        figures = f"{resident_mib():>15.1f}{sys.getallocatedblocks():>15,}{1000 * seconds:>13.2f}"
        print(f"{part * (steps // 5):>9,}{figures}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parts = [*(make.__name__ for make in WORKLOADS), "memory"]
    parser.add_argument("parts", nargs="*", metavar="|".join(parts), default=parts)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--steps", type=int, default=100_000, help="of the long run")
    parser.add_argument("--device", default="cpu", help="for the timings")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"the parts are {', '.join(parts)}, not {unknown.pop()}")
    torch.set_num_threads(1)
    if makers := [make for make in WORKLOADS if make.__name__ in options.parts]:
        compare_times(makers, options.rounds, options.device)
    if "memory" in options.parts:
        follow_memory(options.steps)


if __name__ == "__main__":
    main()
