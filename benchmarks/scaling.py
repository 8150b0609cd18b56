"""How tracing's memory and time grow: python benchmarks/scaling.py. It needs Linux and 8 GB.

Each figure comes from a new process, since a process's peak memory never falls.
"""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from timing import timed
from torch import nn
from workloads import WORKLOADS, Workload

import whynan
from whynan.session.options import DEFAULT_EVIDENCE_BUDGET

BUDGET_MIB = DEFAULT_EVIDENCE_BUDGET / 2**20


def alone(function: Callable[..., Any], *arguments: Any) -> Any:
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, torch.set_num_threads, (1,)) as pool:
        return pool.submit(function, *arguments).result()


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def peak_of_training(make: Callable[[], Workload], traced: bool) -> float:
    """Above what the imports take."""
    torch.optim.SGD([torch.zeros(1)]), whynan.trace()
    before, workload = peak_mib(), make()
    with whynan.trace() if traced else contextlib.nullcontext():
        for _ in range(12):
            workload.step(workload.batch)
    return peak_mib() - before


class Chain(nn.Module):
    """Each link has a harmless mask, so that provenance is kept too."""

    def __init__(self, links: int) -> None:
        super().__init__()
        self.links, self.layer = links, nn.Linear(16, 16)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for _ in range(self.links):
            x = x + self.layer(x).masked_fill(torch.arange(16) == 0, -torch.inf).softmax(-1)
        return x


def chain(links: int) -> Workload:
    model = Chain(links)
    return Workload(model, torch.optim.AdamW(model.parameters()), (torch.randn(8, 16), torch.arange(8)))


def long_run(steps: int) -> list[tuple[float, float, int]]:
    """Seconds per step, peak memory and Python's blocks, after a tenth of the steps and after them all."""
    workload, readings = chain(4), []
    with whynan.trace():
        for count in (steps // 10, steps - steps // 10):
            timed(lambda: workload.step(workload.batch), count - 100)
            seconds = timed(lambda: workload.step(workload.batch), 100)
            gc.collect()
            readings.append((seconds, peak_mib(), sys.getallocatedblocks()))
    return readings


def seconds_per_step(links: int) -> float:
    workload = chain(links)
    with whynan.trace():
        return statistics.median(timed(lambda: workload.step(workload.batch), 1) for _ in range(15))


def explain_large_fault(elements: int) -> tuple[float, str]:
    x = torch.ones(elements)
    x[elements // 3] = -1
    x.requires_grad_()
    began = time.process_time()
    try:
        with whynan.trace():
            (x.log() * 2).sum().backward()
    except whynan.NonFiniteError as error:
        return time.process_time() - began, f"{error.finding.headline}, at {error.finding.elements.index}"
    raise AssertionError("the fault was missed")


def least_seconds(work: Callable[[], object]) -> float:
    return min(timed(work, 1) for _ in range(5))


class ManyHeads(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(4, 4) for _ in range(count))

    def training_step(self, x: torch.Tensor) -> None:
        for head in self.heads:
            head(x)


def submodule_calls(count: int) -> tuple[float, float]:
    """Return the seconds, plain and traced, for a method other than `forward` to call each of its modules."""
    model, x = ManyHeads(count), torch.ones(4)
    plain = least_seconds(lambda: model.training_step(x))
    with whynan.trace():
        return plain, least_seconds(lambda: model.training_step(x))


def harmless_infinities(count: int) -> tuple[float, float]:
    """Return the traced seconds for clean ops, and for the same ops when each log gives a harmless -inf."""
    weight = torch.rand(16, 16, requires_grad=True)

    def step(probabilities: torch.Tensor) -> None:
        sum((probabilities.log() + weight).exp().sum() for _ in range(count)).backward()

    clean, with_zeros = torch.rand(16, 16) + 0.1, torch.rand(16, 16).triu()
    with whynan.trace():
        return least_seconds(lambda: step(clean)), least_seconds(lambda: step(with_zeros))


class Vertex:
    def __init__(self) -> None:
        self.neighbours: list[Vertex] = []


def linked_batch(count: int) -> tuple[float, float]:
    """Return the seconds for a step, plain and watched, whose batch holds a graph of Python objects."""
    vertices = [Vertex() for _ in range(count)]
    for index, vertex in enumerate(vertices):
        vertex.neighbours += [vertices[(index * step + 1) % count] for step in (1, 7, 31)]
    model, batches = nn.Linear(4, 1), [(torch.ones(4), vertices)] * 10
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def epoch(batches: Iterable[Any]) -> None:
        for x, _ in batches:
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()

    plain = least_seconds(lambda: epoch(batches))
    return plain / 10, least_seconds(lambda: epoch(whynan.watch(batches, model, optimizer))) / 10


def print_growth() -> None:
    print("seconds at one and at ten times the size, and the ratio of the two")
    for job, size, names in (
        (submodule_calls, 2000, ("plain", "traced")),
        (harmless_infinities, 600, ("clean", "infinite")),
        (linked_batch, 400, ("plain", "watched")),
    ):
        small, large = alone(job, size), alone(job, 10 * size)
        parts = (
            f"{name} {a:.4f}, {b:.4f}, {b / a:.1f}" for name, a, b in zip(names, small, large, strict=True)
        )
        print(f"  {job.__name__} at {size:,}: {'; '.join(parts)}")


def main() -> None:
    print_growth()
    print(f"peak MiB above the imports; the bound is 1.25 times plain plus the budget of {BUDGET_MIB:.0f}")
    for make in WORKLOADS:
        plain, traced = (alone(peak_of_training, make, traced) for traced in (False, True))
        bound = 1.25 * plain + BUDGET_MIB
        print(f"  {make.__name__:14} plain {plain:.0f}, traced {traced:.0f}, bound {bound:.0f}")
    pace, peak, blocks = (late / early for early, late in zip(*alone(long_run, 5000), strict=True))
    print(f"step 5,000 over step 500: time {pace:.2f}, peak memory {peak:.2f}, Python's blocks {blocks:.2f}")
    few, many = (alone(seconds_per_step, links) for links in (100, 1000))
    print(f"time at ten times the ops per step: {many / few:.1f}")
    seconds, finding = alone(explain_large_fault, 100_000_000)
    print(f"100 million elements: {seconds:.1f} s ({finding})")


if __name__ == "__main__":
    main()
