"""Check whynan on a real GPU in under ten minutes: python benchmarks/gpu.py [--device mps]

It runs the device tests, the cases and the timing benchmarks from this checkout, with the torch that is
installed, and prints a table. It downloads nothing. `--device sim` is a dry run on the simulator.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
NEEDS = ("torch", "numpy", "rich", "jinja2", "safetensors", "pytest")
WORKLOADS = ["spiking", "transformer", "convolutional"]
SECONDS = {"device": 30, "tests": 100, "cases": 250, "tracing": 110, "watching": 90}
"""The limit for each part. Together they stay under ten minutes."""
MAX_JOBS = 6
DESCRIBE = """
import sys, torch, devices
torch.ones(1, device=devices.load(device := sys.argv[1]))
name = getattr(torch.get_device_module(device), "get_device_name", lambda: device)()
print(f"{name}, torch {torch.__version__}")
"""


class Row(NamedTuple):
    passed: bool
    lines: list[str]
    output: str
    """All that was printed, to be shown if the part has failed."""


def run(part: str, device: str, *arguments: object) -> Row:
    """Run Python on this checkout, and return the lines that it printed."""
    path = os.pathsep.join(map(str, (ROOT / "src", ROOT / "benchmarks", *sys.path[1:])))
    # Torch's usual test for CUDA starts the driver, after which the cases could not be forked.
    environment = {"PYTHONPATH": path, "TEST_DEVICE": device, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    environment |= {"OMP_NUM_THREADS": "1", "WHYNAN_STRICT": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-u", *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as log:
        try:
            status = subprocess.call(
                command, cwd=ROOT, env=os.environ | environment, stdout=log, stderr=log, timeout=SECONDS[part]
            )
            ending = ""
        except subprocess.TimeoutExpired:
            status, ending = 1, f"stopped after {SECONDS[part]} seconds"
        log.seek(0)
        output = log.read() + ending
    return Row(status == 0, output.splitlines(), output)


def last_line(row: Row) -> Row:
    return row._replace(lines=row.lines[-1:])


def cases(device: str) -> Row:
    """Run the cases in several processes, since each one spends seconds on starting the device."""
    files, jobs = sorted(ROOT.glob("benchmarks/cases/*.py")), min(os.cpu_count() or 1, MAX_JOBS)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(jobs) as pool:

        def share(job: int) -> Row:
            options = "--only-whynan", f"--device={device}", f"--json={folder}/{job}.json"
            return run("cases", device, "benchmarks/accuracy.py", *options, *files[job::jobs])

        rows = list(pool.map(share, range(jobs)))
        graded = [wrong for file in Path(folder).iterdir() for wrong in json.loads(file.read_text()).values()]
    right = sum(not wrong for wrong in graded)
    line = f"{right} right, {len(graded) - right} wrong, {len(files) - len(graded)} left out or not reached"
    return Row(right > 0 and all(row.passed for row in rows), [line], "".join(row.output for row in rows))


def parts(device: str, workloads: list[str], rounds: int) -> Iterator[tuple[str, Row]]:
    yield "device", (found := last_line(run("device", device, "-c", DESCRIBE, device)))
    if found.passed:
        tests = "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/devices"
        yield "tests", last_line(run("tests", device, *tests))
        yield "cases", cases(device)
        for part in ("tracing", "watching"):
            options = f"--device={device}", f"--rounds={rounds}"
            yield part, run(part, device, f"benchmarks/{part}.py", *workloads, *options)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    if missing := [name for name in NEEDS if not importlib.util.find_spec(name)]:
        parser.error(f"install these first: {' '.join(missing)}")
    failures, began = [], time.monotonic()
    print(f"{'part':10}{'result':8}{'seconds':>8}")
    for part, row in parts(options.device, options.workloads, options.rounds):
        start = f"{part:10}{'ok' if row.passed else 'FAILED':8}{time.monotonic() - began:8.0f}  "
        print(start + ("\n" + " " * len(start)).join(row.lines[-6:]), flush=True)
        failures += [] if row.passed else [f"\n== {part} ==\n{row.output}"]
        began = time.monotonic()
    print(*failures, sep="", end="\n" if failures else "")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
