"""`whynan fix` from end to end. Each run of the script is a process, so the search is tested apart."""

import functools
import os
import re
import signal
import subprocess
import sys
import tempfile
import time

import pytest
import torch
from overlaid_runs import snapshot

from whynan.cli import FOUND, MISUSED, main
from whynan.results import report

TRAIN = """\
import os
import torch
from losses import loss_of

# A shell's writes are not contained, so this counts the runs.
os.system(f"echo {torch.rand(1).item()} >> runs.log")
w = torch.tensor([0.0, 1.0], requires_grad=True)
loss_of(w).backward()
"""
TWO_FAULTS = """\
# coding: latin-1
def loss_of(w):
\tlength = w.sqrt().sum()  # \xe9
\tlength.backward()
\treturn w.acos().sum()
"""
ONE_FAULT = "def loss_of(w):\n    return w.sqrt().sum()\n"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(TRAIN)
    return tmp_path


def fix(capfd, *arguments):
    status = main(["fix", *arguments])
    output = capfd.readouterr()
    return status, output.out, " ".join(output.err.split())


def test_two_faults_are_cured_in_turn_and_written_in_the_files_own_style(project, capfd):
    original = TWO_FAULTS.replace("\n", "\r\n").encode("latin-1")
    (project / "losses.py").write_bytes(original)
    status, diff, told = fix(capfd, "--apply", "train.py")
    assert status == 0, told
    assert re.search("Not contained: .* it recurs.* another appears: acos.* cured: .* wrote losses.py", told)
    assert "+\treturn w.clamp(-1 + 1e-6, 1 - 1e-6).acos().sum()" in diff
    expected = original.replace(b"w.sqrt", b"w.clamp(min=1e-12).sqrt")
    expected = expected.replace(b"w.acos", b"w.clamp(-1 + 1e-6, 1 - 1e-6).acos")
    assert (project / "losses.py").read_bytes() == expected
    draws = (project / "runs.log").read_text().split()
    assert len(draws) > 2 and len(set(draws)) == 1


RESUMING = """\
import os
import torch

start = torch.load("last.pt")
assert os.listdir("logs") == ["old.txt"] and os.environ["WANDB_MODE"] == "disabled"
os.rename("logs/old.txt", "logs/older.txt")
w = torch.ones(1, requires_grad=True)
optimizer = torch.optim.SGD([w], lr=0.0)
for step in range(start, 6):
    torch.save(step + 1, "last.pt")
    optimizer.zero_grad()
    (w * (step - 3)).abs().sqrt().sum().backward()
    optimizer.step()
"""


def test_every_run_starts_from_the_users_checkpoint_and_leaves_it(
    project, capfd, monkeypatch, tmp_path_factory
):
    (project / "train.py").write_text(RESUMING)
    torch.save(2, project / "last.pt")
    (project / "logs").mkdir()
    (project / "logs" / "old.txt").write_text("kept")
    before, temp = snapshot(project), tmp_path_factory.mktemp("temp")
    monkeypatch.setattr(tempfile, "tempdir", str(temp))
    status, diff, told = fix(capfd, "train.py")
    assert status == 0 and "cured" in told and ".clamp(" in diff, told
    assert snapshot(project) == before and not list(temp.iterdir())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_script_and_removes_the_scratch_folder(project, tmp_path_factory, number):
    (project / "train.py").write_text(
        "import os, time\nos.system(f'echo {os.getpid()} > pid')\ntime.sleep(200)"
    )
    temp, pid = tmp_path_factory.mktemp("temp"), project / "pid"
    command = [sys.executable, "-m", "whynan", "fix", "train.py"]
    # A shell starts its background jobs with SIGINT ignored.
    reset = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, env={**os.environ, "TMPDIR": str(temp)}, preexec_fn=reset) as process:
        while process.poll() is None and not (pid.exists() and pid.read_text()):
            time.sleep(0.1)
        process.send_signal(number)
    assert process.returncode == 128 + number and not list(temp.glob("whynan-*"))
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid.read_text()), 0)


def test_a_failure_that_does_not_recur_leaves_the_result_unverified(project, capfd):
    once = "import os\n\nFIRST = os.path.getsize('runs.log') if os.path.exists('runs.log') else 0\n"
    source = once + ONE_FAULT.replace("w.sqrt()", "(w + FIRST).sqrt()")
    (project / "losses.py").write_text(source)
    status, diff, told = fix(capfd, "--apply", "train.py")
    assert status == 1 and "did NOT recur" in told and "UNVERIFIED" in told and ".clamp(" in diff
    assert (project / "losses.py").read_text() == source


def test_a_failure_with_no_edit_is_shown_and_not_run_again(project, capfd):
    (project / "losses.py").write_text(ONE_FAULT.replace("w.sqrt()", "(w - 5).log()"))
    assert main(["run", "--json", "report.json", "train.py"]) == FOUND
    assert report.load(project / "report.json").findings
    status, diff, told = fix(capfd, "--report", "report.json", "train.py")
    assert (status, diff) == (FOUND, "") and "no edit is on offer" in told
    assert len((project / "runs.log").read_text().split()) == 1


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ([], "name a script"),
        (["absent.py"], "cannot open absent.py"),
        (["--seed", "-1", "train.py"], "--seed must be"),
        (["--steps", "0", "train.py"], "--steps must be"),
        (["--report", "train.py", "train.py"], "not JSON"),
    ],
)
def test_a_misuse_is_refused_before_any_run(project, capfd, arguments, reason):
    status, _, told = fix(capfd, *arguments)
    assert status == MISUSED and reason in told
    assert not (project / "runs.log").exists()
