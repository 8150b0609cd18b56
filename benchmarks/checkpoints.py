"""Peak memory and time of `whynan inspect` on a large checkpoint, in each format. Linux only."""

from __future__ import annotations

import math
import subprocess
import sys
import tempfile
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

# VmHWM counts mapped pages. Unlike ru_maxrss, it does not start from the parent's size.
MEASURED = """
import pathlib, sys, time
from whynan.cli import main
status = main(["inspect", sys.argv[1]])
peak = pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
print(status, int(peak) // 1024, time.process_time())
"""


def measure(label: str, path: Path) -> None:
    done = subprocess.run([sys.executable, "-c", MEASURED, path], capture_output=True, text=True, check=True)
    status, peak, seconds = done.stdout.splitlines()[-1].split()
    assert status == "3", done.stdout
    print(f"| {label} | {peak} MiB | {float(seconds):.1f} s |")


def main() -> None:
    weights = {f"layers.{n}.weight": torch.randn(4096, 4096) for n in range(12)}
    weights["embedding.weight"] = torch.randn(16384, 4096)
    weights["embedding.weight"][-1, -1] = math.nan
    savers = {
        "a file of one number": lambda path: torch.save(torch.tensor(math.nan), path),
        "torch.save": lambda path: torch.save(weights, path),
        "legacy": lambda path: torch.save(weights, path, _use_new_zipfile_serialization=False),
        "safetensors": lambda path: safetensors.torch.save_file(weights, path),
        "distributed": lambda path: dcp.save(weights, checkpoint_id=path),
        "torch.save, all NaN": lambda path: torch.save({k: w * math.nan for k, w in weights.items()}, path),
    }
    for label, save in savers.items():
        with tempfile.TemporaryDirectory() as folder:
            save(Path(folder, "checkpoint"))
            measure(label, Path(folder, "checkpoint"))


if __name__ == "__main__":
    main()
