"""Whole scripts with known faults, through the accuracy benchmark's own command."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
CASES = runpy.run_path(str(BENCHMARKS / "labels.py"))["read_cases"]([BENCHMARKS / "cases"])
pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="the cases run in forked processes")


def accuracy(*arguments):
    command = [sys.executable, BENCHMARKS / "accuracy.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def mistakes(tmp_path_factory):
    """What whynan got wrong in each case, from one run of them all."""
    path = tmp_path_factory.mktemp("cases") / "mistakes.json"
    result = accuracy("--only-whynan", "--json", path)
    assert path.exists(), result.stdout + result.stderr
    return json.loads(path.read_text())


@pytest.mark.parametrize("name", [case.name for case in CASES])
def test_a_case_gets_its_whole_diagnosis_and_its_edit_cures(name, mistakes):
    assert mistakes[name] == []


def test_a_wrong_line_would_be_noticed(tmp_path):
    lines = ["# expect: cause=domain", "import torch", "x = torch.ones(1)  #@ origin", "print((-x).log())"]
    (tmp_path / "mislabelled.py").write_text("\n".join(lines))
    result = accuracy(tmp_path, "--json", tmp_path / "mistakes.json")
    assert result.returncode == 1
    assert "mislabelled: line is 4" in result.stdout
    assert "line is 4" in json.loads((tmp_path / "mistakes.json").read_text())["mislabelled"]
