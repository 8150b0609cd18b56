"""What tracing costs beside plain torch and `detect_anomaly`: python benchmarks/tracing.py [--device cuda]

Each way trains in a process of its own, and they take turns step by step, so that a busy spell hits all.
Each round has new processes, because a step's page faults depend on how the heap happens to be laid out.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import statistics
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection

import devices
import torch
from timing import timed
from workloads import WORKLOADS, distilgpt2

import whynan
from whynan.recording.track import BURST_STEPS, EVERY

MAKERS = {make.__name__: make for make in (*WORKLOADS, distilgpt2)}
WAYS: dict[str, Callable[[], contextlib.AbstractContextManager[object]]] = {
    "plain": contextlib.nullcontext,
    "detect_anomaly": torch.autograd.detect_anomaly,
    "whynan.trace": whynan.trace,
}
STEPS = 2 * EVERY
"""The recorder samples each of the first `BURST_STEPS`, which are not counted, and then one in `EVERY`."""


def train(name: str, way: str, device: str, turns: Connection) -> None:
    """Make one step each time that the parent says so, and send back its seconds."""
    warnings.filterwarnings("ignore", "Anomaly Detection")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    workload = MAKERS[name]()
    workload.model.to(devices.load(device))
    batch = workload.batch[0].to(device), workload.batch[1].to(device)
    with WAYS[way]():
        while turns.recv():
            turns.send(timed(lambda: workload.step(batch), 1, device))


def one_round(name: str, device: str) -> dict[str, float]:
    """Return the seconds that each way took for the same steps."""
    context, pipes, seconds = multiprocessing.get_context("spawn"), {}, dict.fromkeys(WAYS, 0.0)
    for way in WAYS:
        pipes[way], theirs = context.Pipe()
        context.Process(target=train, args=(name, way, device, theirs), daemon=True).start()
        theirs.close()
    for step in range(BURST_STEPS + STEPS):
        for way in list(WAYS)[:: 1 if step % 2 else -1]:
            pipes[way].send(True)
            seconds[way] += pipes[way].recv() * (step >= BURST_STEPS)
    for pipe in pipes.values():
        pipe.send(False)
    for process in context.active_children():
        process.join()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", metavar="|".join(MAKERS), default=list(MAKERS)[:-1])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"torch {torch.__version__} on {options.device}; time over plain torch's: median (least to most)")
    for name in options.workloads:
        rounds, columns = [one_round(name, options.device) for _ in range(options.rounds)], []
        for way in list(WAYS)[1:]:
            found = [seconds[way] / seconds["plain"] for seconds in rounds]
            columns.append(f"{way} {statistics.median(found):.2f} ({min(found):.2f} to {max(found):.2f})")
        print(f"{name:14}", *columns, sep="   ", flush=True)


if __name__ == "__main__":
    main()
