"""What `whynan run --watch` costs a healthy job, through the command itself.

    python benchmarks/watched_job.py [WORKLOAD ...] [--rounds N] [--device cuda]

Each way is a process of its own. They take turns round by round, so that a busy spell hits them all. The
first round has the traced start, and is not counted. "plain again" shows the noise. distilgpt2 is
downloaded from Hugging Face, and runs only if it is named.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import hashlib
import itertools
import os
import resource
import subprocess
import sys

import devices
import torch
from timing import now, ratios
from torch import nn
from workloads import WORKLOADS, Workload, distilgpt2


def mlp() -> Workload:
    layers = nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)
    model = nn.Sequential(*layers)
    batch = torch.randn(64, 64), torch.randint(10, (64,))
    return Workload(model, torch.optim.Adam(model.parameters(), lr=1e-5), batch)


MAKERS = {make.__name__: make for make in (*WORKLOADS, mlp, distilgpt2)}
WAYS = {"plain": [], "plain again": [], "watch()": [], "run --watch": ["-m", "whynan", "run", "--watch"]}


def job(name: str, way: str, device: str) -> None:
    """Run one round for each line of input, and print its seconds per step."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    workload, steps = MAKERS[name](), 320 if name == "mlp" else 16
    workload.model.to(devices.load(device))
    batch = workload.batch[0].to(device), workload.batch[1].to(device)
    for _ in sys.stdin:
        batches = itertools.repeat(batch, steps)
        if way == "watch()":
            import whynan

            batches = whynan.watch(batches, workload.model, workload.optimizer)
        began = now(device)
        for each in batches:
            workload.step(each)
        print((now(device) - began) / steps, flush=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    digest = hashlib.sha256()
    for value in workload.model.state_dict().values():
        digest.update(value.cpu().numpy())
    print(peak, digest.hexdigest())


def one_round(process: subprocess.Popen[str], seconds: list[float]) -> float:
    print(file=process.stdin, flush=True)
    seconds.append(float(process.stdout.readline()))
    return seconds[-1]


def compare(name: str, rounds: int, device: str) -> None:
    with contextlib.ExitStack() as stack:
        processes, seconds = {}, {way: [] for way in WAYS}
        for way, prefix in WAYS.items():
            command = [sys.executable, *prefix, __file__, name, "--way", way, "--device", device]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            environment = {**os.environ, "OMP_NUM_THREADS": "1"}
            processes[way] = stack.enter_context(
                subprocess.Popen(command, text=True, env=environment, **pipes)
            )
        timers = {way: functools.partial(one_round, processes[way], seconds[way]) for way in WAYS}
        found = ratios(timers, rounds)
        ends = {way: process.communicate()[0].split() for way, process in processes.items()}
    print(f"{name}, {1000 * min(seconds['plain']):.2f} ms a step")
    for way, (peak, digest) in ends.items():
        same = "bit-identical" if digest == ends["plain"][1] else "DIFFERENT"
        print(f"  {way:<14}{found[way]:>7.3f}{peak:>7} MiB   {same}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", metavar="|".join(MAKERS), default=list(MAKERS)[:-1])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--way", help=argparse.SUPPRESS)
    options = parser.parse_args()
    for name in options.workloads:
        job(name, options.way, options.device) if options.way else compare(
            name, options.rounds, options.device
        )


if __name__ == "__main__":
    main()
