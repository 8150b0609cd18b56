"""Timing several ways of doing the same work, in one interleaved run."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping

import torch


def now(device: str = "cpu") -> float:
    """CPU time on the CPU, which a busy machine disturbs least; wall time on an accelerator."""
    if device == "cpu":
        return time.process_time()
    torch.accelerator.synchronize()
    return time.perf_counter()


def timed(work: Callable[[], object], repeats: int, device: str = "cpu") -> float:
    """Seconds per call of `work`."""
    began = now(device)
    for _ in range(repeats):
        work()
    return (now(device) - began) / repeats


def ratios(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Each contender returns its own time. The result is its median ratio to the first, round by round."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds + 1):
        for name in list(contenders)[:: 1 if number % 2 else -1]:
            times[name].append(contenders[name]())
    baseline = next(iter(times.values()))[1:]  # the first round warms up
    return {
        name: statistics.median(own / base for own, base in zip(seconds[1:], baseline, strict=True))
        for name, seconds in times.items()
    }
