"""A seeded sample of the sweep over torch's operator database."""

import subprocess
import sys
from pathlib import Path

SWEEP = Path(__file__).parents[2] / "benchmarks" / "opinfo.py"
# A naive dispatch mode gets these wrong.
TREACHEROUS = ["linalg.pinv", "linalg.lstsq", "fft.hfft", "linalg.vecdot", "sgn"]


def test_operators_give_the_same_bits_and_no_finding():
    command = [sys.executable, SWEEP, *TREACHEROUS, "--sample", "60", "--inputs", "1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-2000:]
