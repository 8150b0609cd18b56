"""Running a script under an overlay, and comparing that with running it for real."""

import difflib
import os
import stat
import subprocess
import sys
import textwrap
from pathlib import Path

from whynan.overlay import scratch_overlay

PRELUDE = """\
import glob, io, os, shutil, sys, tempfile
from pathlib import Path

def attempt(function, *args, **kwargs):
    try:
        print(function(*args, **kwargs))
    except OSError as error:
        print(type(error).__name__, error.errno, error.filename, error.filename2)

def show_tree(top="."):
    for folder, folders, files in os.walk(top):
        folders.sort()
        for path in (Path(folder, name) for name in sorted(folders + files) if name != "script.py"):
            content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
            print(path, oct(path.lstat().st_mode), content)

"""


def make_project(folder):
    (folder / "runs" / "old" / "logs").mkdir(parents=True)
    (folder / "empty").mkdir()
    for name in "last.pt", "notes.txt", "runs/best.pt", "runs/old/a.pt", "runs/old/logs/log.txt":
        (folder / name).write_text(f"the user's {name}\n")
    (folder / "latest").symlink_to("runs/old")
    (folder / "link.pt").symlink_to("last.pt")
    (folder / "dangling").symlink_to("runs/new.pt")
    return folder


def snapshot(folder):
    """Everything about the files below a folder that a script could change."""
    result = {}
    for path in folder, *folder.rglob("*"):
        status = path.lstat()
        content = path.read_bytes() if stat.S_ISREG(status.st_mode) else None
        result[path] = (content, status.st_ino, status.st_mode, status.st_mtime_ns, status.st_ctime_ns)
    return result


def run_python(folder, environment):
    command = [sys.executable, "script.py"]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return done.stdout.replace(str(folder), "PROJECT")


def run_overlaid(folder, source):
    """Return a script's output under an overlay, having checked that it left nothing behind."""
    (folder / "script.py").write_text(PRELUDE + textwrap.dedent(source))
    before = snapshot(folder)
    with scratch_overlay() as overlay:
        output = run_python(folder, overlay.environment)
    assert snapshot(folder) == before
    assert not Path(overlay.environment["WHYNAN_OVERLAY"]).exists()
    return output


def assert_same_as_for_real(folder, source):
    """Run a script under an overlay, then for real in the same folder, and compare what it prints."""
    overlaid = run_overlaid(folder, source)
    before = snapshot(folder)
    real = run_python(folder, {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"})
    assert overlaid == real, "\n".join(difflib.unified_diff(real.splitlines(), overlaid.splitlines()))
    assert real and snapshot(folder) != before
