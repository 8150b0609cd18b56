"""One run of the user's script in a process of its own, which changes none of the user's files."""

from __future__ import annotations

import contextlib
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from whynan.overlay import scratch_overlay
from whynan.reports.text import say
from whynan.rerunning.plan import POLL_SECONDS, RerunFolder, RerunPlan
from whynan.results import report
from whynan.results.codec import FormatError
from whynan.results.finding import Finding
from whynan.results.report import Report

CHILD = "whynan.cli.rerun_child"
"""The module that carries out a plan."""
SECONDS_BETWEEN_LOG_LINES = 30


@dataclass(frozen=True)
class ScriptRun:
    """How one run of the script ended."""

    report: Report | None
    status: int
    last_error: str
    """The last line that the script wrote to stderr."""
    folder: RerunFolder

    @property
    def failure(self) -> Finding | None:
        return self.report.findings[0] if self.report and self.report.findings else None

    @property
    def steps(self) -> int:
        return self.report.history.steps if self.report and self.report.history else 0


@contextlib.contextmanager
def rerun_script(
    plan: RerunPlan,
    edited: Mapping[Path, bytes] | None = None,
    is_enough: Callable[[RerunFolder], bool] = lambda folder: False,
) -> Iterator[ScriptRun]:
    """Run the script until it ends or `is_enough`. The result's folder lasts as long as the block.

    Its output is hidden. It runs under a new overlay, so each run starts from the user's files as they are,
    but for those that have `edited` contents.
    """
    with scratch_overlay() as overlay:
        folder, copies = RerunFolder(overlay.shared_folder), {}
        for index, (path, content) in enumerate((edited or {}).items()):
            (copy := folder.path / f"patched-{index}").write_bytes(content)
            copies[str(path)] = str(copy)
        folder.write_plan(replace(plan, patched=copies))
        hashing = {} if plan.random.seed is None else {"PYTHONHASHSEED": str(plan.random.seed)}
        with folder.errors.open("wb") as errors:
            process = subprocess.Popen(
                python_command(CHILD, str(folder.path)),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                env=hashing | overlay.environment,
            )
        try:
            with _showing_progress(plan.last_step) as show_step:
                while not _ends_soon(process) and not is_enough(folder):
                    if (step := folder.step()) is not None:
                        show_step(step)
        finally:
            process.kill()
            process.wait()
        yield ScriptRun(_report(folder), process.returncode, _last_line(folder.errors), folder)


def python_command(module: str, *arguments: str) -> list[str]:
    """Return the command that runs a module in this python, with this python's flags, such as -O."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]  # as multiprocessing does
    return [sys.executable, *flags, "-m", module, *arguments]


@contextlib.contextmanager
def exiting_on_termination() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into an exit, so that the script is stopped and its scratch folder removed."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [number for number in signal.Signals if is_main and number.name in ("SIGTERM", "SIGHUP")]
    with contextlib.ExitStack() as stack:
        for number in numbers:
            if signal.getsignal(number) == signal.SIG_DFL:  # nohup ignores SIGHUP
                signal.signal(number, lambda number, _: sys.exit(128 + number))
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield


@contextlib.contextmanager
def _showing_progress(last_step: int | None) -> Iterator[Callable[[int], None]]:
    """Give a function that shows the step: in place on a terminal, and now and then in a log."""
    is_live, goal = sys.stderr.isatty(), f" of {last_step:,}" if last_step else ""
    told_at = time.monotonic()

    def show_step(step: int) -> None:
        nonlocal told_at
        if is_live:
            print(f"\r  step {step:,}{goal}", end="", file=sys.stderr, flush=True)
        elif time.monotonic() - told_at > SECONDS_BETWEEN_LOG_LINES:
            told_at = time.monotonic()
            say(f"  step {step:,}{goal}")

    try:
        yield show_step
    finally:
        if is_live:
            print("\r" + " " * 40, end="\r", file=sys.stderr, flush=True)


def _ends_soon(process: subprocess.Popen[bytes]) -> bool:
    try:
        process.wait(POLL_SECONDS)
    except subprocess.TimeoutExpired:
        return False
    return True


def _report(folder: RerunFolder) -> Report | None:
    try:
        written = report.load(folder.report)
        return written if written.complete or written.findings else None
    except FormatError:
        return None


def _last_line(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 4096, 0))
        rows = file.read().decode(errors="replace").strip().splitlines()
    return next((row for row in reversed(rows) if not row.startswith("whynan: ")), rows[-1] if rows else "")
