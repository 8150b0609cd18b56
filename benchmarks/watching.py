"""What `guard` and `watch` cost a healthy run: time, memory over a long run, and any change in its results.

    python benchmarks/watching.py [WORKLOAD or memory ...] [--rounds N] [--steps N] [--device cuda]

The recorder is always on. A round is 16 steps, so that each holds one of the steps sampled in full.
"plain again" shows the noise.
"""

from __future__ import annotations

import argparse
import gc
import itertools
import operator
import os
import statistics
import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import devices
import torch
from timing import now, timed
from torch import Tensor, nn
from workloads import WORKLOADS, Workload

import whynan
from whynan.recording.track import EVERY

WAYS = ("plain", "plain again", "guard", "watch")


def time_steps(workloads: dict[str, Workload], steps: int, device: str) -> dict[str, list[float]]:
    """Seconds for each step of each way. They take turns step by step, so that a busy spell hits them all."""
    seconds: dict[str, list[float]] = {way: [] for way in WAYS}
    guarded, watched = workloads["guard"], workloads["watch"]
    calls = {way: workloads[way].step for way in ("plain", "plain again")}
    calls["guard"] = whynan.guard(guarded.model, guarded.optimizer)(guarded.step)

    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        """The other ways run while the loop fetches, which is the only time that it is not watching."""
        turns = deque(calls)
        for _ in range(steps):
            turns.rotate()
            for way in turns:
                seconds[way].append(timed(partial(calls[way], workloads[way].batch), 1, device))
            began = now(device)
            yield watched.batch
            seconds["watch"].append(now(device) - began)

    for batch in whynan.watch(batches(), watched.model, watched.optimizer):
        watched.step(batch)
    return seconds


def by_round(seconds: list[float]) -> list[float]:
    """The first round warms up."""
    return [sum(seconds[start : start + EVERY]) for start in range(EVERY, len(seconds), EVERY)]


def build(make: Callable[[], Workload], device: str) -> Workload:
    torch.manual_seed(0)
    workload = make()
    workload.model.to(device)
    workload.batch = (workload.batch[0].to(device), workload.batch[1].to(device))
    return workload


def compare_times(makers: list[Callable[[], Workload]], rounds: int, device: str) -> None:
    print(f"{'':<16}" + "".join(f"{name:>13}" for name in WAYS[1:]) + "   weights and buffers")
    for make in makers:
        workloads = {name: build(make, device) for name in WAYS}
        seconds = time_steps(workloads, (rounds + 1) * EVERY, device)
        plain, *rest = (by_round(seconds[way]) for way in WAYS)
        found = [statistics.median(map(operator.truediv, own, plain)) for own in rest]
        expected, *others = (workload.model.state_dict() for workload in workloads.values())
        same = all(torch.equal(state[key], expected[key]) for state in others for key in expected)
        figures = "".join(f"{ratio:>13.3f}" for ratio in found)
        print(f"{make.__name__:<16}{figures}   {'bit-identical' if same else 'DIFFERENT'}", flush=True)


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def follow_memory(steps: int) -> None:
    torch.set_flush_denormal(True)  # or plain torch itself slows down as the loss nears zero
    model = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4))
    batch = torch.randn(32, 16), torch.randint(4, (32,))
    workload = Workload(model, torch.optim.AdamW(model.parameters(), lr=1e-4), batch)

    def epoch() -> None:
        for each in whynan.watch(itertools.repeat(batch, steps // 5), model, workload.optimizer):
            workload.step(each)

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
    parser.add_argument("--device", type=devices.load, default="cpu", help="for the timings")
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
