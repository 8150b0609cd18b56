import subprocess
import sys

import pytest

from whynan.cli import main
from whynan.reports.html import report_page
from whynan.results.report import load

SCRIPT = """import os, torch
open("started", "w").close()
os.chdir("..")
torch.zeros(2, requires_grad=True).sqrt().sum().backward()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT)
    return tmp_path


def test_the_page_is_the_one_that_show_makes_from_the_json(folder):
    command = [sys.executable, "-m", "whynan", "run", "--html", "run.html", "--json", "run.json", "train.py"]
    assert subprocess.run(command, capture_output=True).returncode == 3
    page = (folder / "run.html").read_text(encoding="utf-8")
    assert "<mark>torch.zeros(2, requires_grad=True).sqrt()</mark>" in page
    # Paths are shown from the working folder, which the script has changed.
    assert page.replace(f">{folder.name}/train.py:", ">train.py:") == report_page(load(folder / "run.json"))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (["--html", "absent/run.html"], "there is no folder absent"),
        (["--html", "out", "--json", "./out"], "both name out"),
        (["--html", "train.py"], "will not write a report over train.py"),
    ],
)
def test_a_bad_path_gets_one_line_before_the_script_starts(options, reason, folder, capsys):
    assert main(["run", *options, "train.py"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert reason in line
    assert [path.name for path in folder.iterdir()] == ["train.py"]
