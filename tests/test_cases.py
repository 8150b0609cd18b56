"""Whole scripts with known faults, through the accuracy benchmark's own command."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="the cases run in forked processes")


def accuracy(*arguments):
    command = [sys.executable, BENCHMARKS / "accuracy.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_each_case_gets_its_whole_diagnosis_and_each_edit_cures():
    result = accuracy("--only-whynan")
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_wrong_line_would_be_noticed(tmp_path):
    lines = ["# expect: cause=domain", "import torch", "x = torch.ones(1)  #@ origin", "print((-x).log())"]
    (tmp_path / "mislabelled.py").write_text("\n".join(lines))
    result = accuracy(tmp_path)
    assert result.returncode == 1
    assert "mislabelled: line is 4" in result.stdout
