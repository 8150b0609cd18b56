"""The device tests and the benchmark's cases on the simulator, each in a process of its own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="the simulator is built with g++ on Linux"
)


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)


def test_the_device_tests_pass():
    result = python("-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/devices", TEST_DEVICE="sim")
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("switches", "left_out"),
    [("asserts", 0), ("no_float64,lacks:take,max_drops_nan", 1)],
    ids=["cuda", "mps"],
)
def test_the_cases_score_as_on_the_cpu(switches, left_out, tmp_path):
    """A case is left out if it needs float64 on a device that has none."""
    path = tmp_path / "mistakes.json"
    result = python(
        "benchmarks/accuracy.py", "--only-whynan", "--device=sim", f"--json={path}", SIMULATE=switches
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert len(json.loads(path.read_text())) == len(list(ROOT.glob("benchmarks/cases/*.py"))) - left_out
