"""`whynan run`: run a program as python would, traced."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from whynan.capsules.format import usable_directory
from whynan.cli import FOUND, UsageError, add_program_arguments
from whynan.cli.supervision import SupervisedProcess
from whynan.reports import html
from whynan.reports.text import say
from whynan.results import files, report
from whynan.results.finding import Finding
from whynan.runner import Program, ProgramError, exit_status, prepare, run_program
from whynan.runner.child_reports import ChildReports


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="write the report here, even for a healthy run"
    )
    parser.add_argument("--html", type=Path, metavar="FILE", help="write it as one self-contained page")
    parser.add_argument(
        "--capsule", type=Path, metavar="DIR", help="save a reproduction of each failure here"
    )
    parser.add_argument(
        "--watch",
        action="store_true",
        help="check each step of a Trainer, Lightning or DataLoader loop, and trace only the one that fails",
    )
    parser.add_argument(
        "--on-failure",
        choices=["raise", "warn", "skip", "pdb"],
        default="raise",
        help="stop the run (the default), report each origin once and go on, drop the step (with --watch), "
        "or open the debugger",
    )
    parser.add_argument(
        "--user-code",
        action="append",
        default=[],
        metavar="PKG",
        help="count this installed package as your own code; may be repeated",
    )
    parser.add_argument(
        "--evidence-budget",
        type=int,
        metavar="MIB",
        help="how much memory to keep recent operands in (default 128)",
    )
    add_program_arguments(parser)
    parser.add_argument("--child-of", type=Path, help=argparse.SUPPRESS)
    parser.set_defaults(whole_program=True)


def execute(options: argparse.Namespace) -> int:
    options.program = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not options.program:
        raise UsageError("name a script to run, as in: whynan run train.py")
    parent = options.child_of and ChildReports(options.child_of)
    if parent:
        own = {"program": options.program, "is_module": options.is_module, "json": None, "html": None}
        vars(options).update(parent.options(), **own)
    else:
        _check(options)
    program = Program(options.program[0], options.program[1:], options.is_module)
    destination, process = _Destination(options.json, options.html), os.getpid()
    supervision = SupervisedProcess(options, parent)
    try:
        prepare(program)
        supervision.run(lambda: run_program(program))
    except ProgramError as error:
        raise UsageError(str(error)) from None
    if os.getpid() != process:  # a child that the program forked has fallen off its end
        return exit_status(supervision.ending)
    with contextlib.closing(supervision):
        status = supervision.conclude()
        _flush()  # a launcher may end this process once another has failed
        if parent:
            supervision.hand_over()
        elif _finish(supervision, destination):
            status = FOUND
    if isinstance(supervision.ending, KeyboardInterrupt):
        _die_of_interrupt()
    return status


def _check(options: argparse.Namespace) -> None:
    """Refuse what would fail only after the training, and make each path absolute."""
    if options.evidence_budget is not None and options.evidence_budget < 0:
        raise UsageError("--evidence-budget cannot be negative")
    if options.on_failure == "skip" and not options.watch:
        raise UsageError("--on-failure skip needs --watch; without it, use --on-failure warn")
    if options.on_failure == "warn" and options.watch:
        raise UsageError("--watch lets no bad step go ahead; use --on-failure skip to drop it and train on")
    json_path, html_path = _writable(options.json), _writable(options.html)
    if json_path and html_path and json_path.resolve() == html_path.resolve():
        raise UsageError(f"--json and --html both name {options.html}")
    options.json, options.html = json_path, html_path
    try:
        options.capsule = options.capsule and usable_directory(options.capsule)
    except ValueError as error:
        raise UsageError(str(error)) from None


def _writable(path: Path | None) -> Path | None:
    """`path`, made proof against the program changing its folder."""
    if path is not None and path.suffix == ".py":  # FILE was left out, and the script took its place
        raise UsageError(f"will not write a report over {path}: name a file for it, then the script")
    if path is not None and (reason := files.why_unwritable(path)):
        raise UsageError(f"cannot write {path}: {reason}")
    return path and path.absolute()


class _Destination:
    """The files that the report goes to."""

    def __init__(self, json_path: Path | None, html_path: Path | None) -> None:
        formats = ((json_path, report.save), (html_path, html.save))
        self.files = [(path, save) for path, save in formats if path]
        self._at_first = self._versions()

    def is_untouched(self) -> bool:
        return self._versions() == self._at_first

    def write(self, whole: report.Report) -> None:
        for path, save in self.files:
            try:
                save(whole, path)
            except OSError as error:
                say(f"could not write {path}: {error.strerror}")

    def _versions(self) -> list[int | None]:
        return [path.stat().st_mtime_ns if os.path.isfile(path) else None for path, _ in self.files]


def _finish(supervision: SupervisedProcess, destination: _Destination) -> bool:
    """Have the report written, by one rank if there are several, and say whether to exit with a finding."""
    whole = supervision.report()
    if supervision.session is None:
        destination.write(whole)
        return bool(whole.findings)
    from whynan.distributed.shutdown import Outlet, finish

    def write(findings: Sequence[Finding]) -> None:
        destination.write(replace(whole, findings=tuple(findings)))

    outlet = Outlet(write, destination.is_untouched) if destination.files else None
    return finish(whole.findings, supervision.ending, outlet)


def _flush() -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()


def _die_of_interrupt() -> None:
    """Python ends by the signal itself after Ctrl-C, so that a calling shell loop stops too."""
    sys.excepthook = lambda *_: None
    raise KeyboardInterrupt
