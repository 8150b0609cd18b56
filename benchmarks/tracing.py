"""What tracing costs beside plain torch and `detect_anomaly`: python benchmarks/tracing.py [--device cuda]"""

from __future__ import annotations

import argparse
import contextlib
import functools
import warnings
from collections.abc import Callable

import devices
import torch
from timing import ratios, timed
from workloads import WORKLOADS, Workload

import whynan
from whynan.recording.track import BURST_STEPS, EVERY

Context = Callable[[], contextlib.AbstractContextManager[object]]
CONTENDERS: dict[str, Context] = {
    "plain": contextlib.nullcontext,
    "detect_anomaly": torch.autograd.detect_anomaly,
    "whynan.trace": whynan.trace,
}


def step_time(step: Callable[[], object], context: Context, device: str) -> float:
    """In the steady state: the recorder samples each of the first steps, and then one in `EVERY`."""
    with context():
        timed(step, BURST_STEPS, device)
        return timed(step, EVERY, device)


def on_device(workload: Workload, device: str) -> Callable[[], object]:
    workload.model.to(device)
    inputs, targets = workload.batch
    return functools.partial(workload.step, (inputs.to(device), targets.to(device)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=[make.__name__ for make in WORKLOADS])
    parser.add_argument("--device", type=devices.load, default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Anomaly Detection")
    print(f"torch {torch.__version__} on {options.device}; time per step as a multiple of plain torch")
    for make in (make for make in WORKLOADS if make.__name__ in options.workloads):
        torch.manual_seed(0)
        step = on_device(make(), options.device)
        contenders = {
            name: functools.partial(step_time, step, context, options.device)
            for name, context in CONTENDERS.items()
        }
        found = ratios(contenders, options.rounds)
        print(f"{make.__name__:14}", *(f"{name} {found[name]:.2f}" for name in list(found)[1:]), sep="   ")


if __name__ == "__main__":
    main()
