"""`whynan run`: run a program as python would, traced."""

from __future__ import annotations

import argparse
import os
import platform
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from whynan import __version__
from whynan.cli import FOUND, UsageError
from whynan.errors import NonFiniteError
from whynan.reports import html
from whynan.reports.text import say
from whynan.results import files, report
from whynan.runner import Program, ProgramError, exit_status, prepare, run_program, wait_for_threads

if TYPE_CHECKING:
    from whynan.session.traces import Trace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="write the report here, even for a healthy run"
    )
    parser.add_argument("--html", type=Path, metavar="FILE", help="write it as one self-contained page")
    parser.add_argument("--capsule", type=Path, metavar="DIR", help="save a reproduction of each failure here")
    parser.add_argument(
        "--on-failure",
        choices=["raise", "warn", "pdb"],
        default="raise",
        help="stop the run (the default), report each origin once and go on, or open the debugger",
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
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]", help="what to run")


def execute(options: argparse.Namespace) -> int:
    words = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not words:
        raise UsageError("name a script to run, as in: whynan run train.py")
    if options.evidence_budget is not None and options.evidence_budget < 0:
        raise UsageError("--evidence-budget cannot be negative")
    program = Program(words[0], words[1:], options.is_module)
    json_path, html_path = _writable(options.json), _writable(options.html)
    if json_path and html_path and json_path.resolve() == html_path.resolve():
        raise UsageError(f"--json and --html both name {options.html}")
    try:
        prepare(program)
    except ProgramError as error:
        raise UsageError(str(error)) from None

    session, process = _session(options, program), os.getpid()
    ending = _run(session, program)
    if os.getpid() != process:  # a child that the program forked has fallen off its end
        return exit_status(ending)
    status = _conclude(session, ending)
    if json_path or html_path:
        _save(session, shlex.join(words), json_path, html_path)
    if isinstance(ending, KeyboardInterrupt):
        _die_of_interrupt()
    return FOUND if session.findings else status


def _writable(path: Path | None) -> Path | None:
    """`path`, made proof against the program changing its folder."""
    if path is not None and path.suffix == ".py":  # FILE was left out, and the script took its place
        raise UsageError(f"will not write a report over {path}: name a file for it, then the script")
    if path is not None and (reason := files.why_unwritable(path)):
        raise UsageError(f"cannot write {path}: {reason}")
    return path and path.absolute()


def _capsules(directory: Path | None) -> Path | None:
    """`directory`, which is made only when there is a failure to save."""
    if directory is None:
        return None
    nearest = next(folder for folder in (directory.absolute(), *directory.absolute().parents) if os.path.exists(folder))
    reason = files.why_unwritable(nearest / "capsule.json") if nearest.is_dir() else f"{nearest} is not a folder"
    if reason:
        raise UsageError(f"cannot save capsules in {directory}: {reason}")
    return directory.absolute()


def _session(options: argparse.Namespace, program: Program) -> Trace:
    from whynan.session.settings import DEFAULT_EVIDENCE_BUDGET, Settings
    from whynan.session.traces import Trace

    own = [program.target.partition(".")[0]] if program.is_module else []
    budget = DEFAULT_EVIDENCE_BUDGET if options.evidence_budget is None else options.evidence_budget << 20
    return Trace(options.on_failure, Settings([*options.user_code, *own], budget, _capsules(options.capsule), whole_program=True))


def _run(session: Trace, program: Program) -> BaseException | None:
    """Run the program to its end, and return the exception that ended it."""
    try:
        with session:
            run_program(program)
            wait_for_threads()
    except ProgramError as error:
        raise UsageError(str(error)) from None
    except BaseException as error:
        return error
    return None


def _conclude(session: Trace, ending: BaseException | None) -> int:
    """Print the program's own exception, then the findings that have not been shown."""
    stopped = isinstance(ending, NonFiniteError)
    status = exit_status(ending.__cause__ if isinstance(ending, NonFiniteError) else ending)
    findings = [*(ending.findings if isinstance(ending, NonFiniteError) else ()), *session.findings]
    if not session.print_new(findings) and stopped and findings[0].symptom:
        say(f"stopped, because {findings[0].symptom.text}. Its origin is reported above.")
    return FOUND if stopped else status


def _save(session: Trace, command: str, json_path: Path | None, html_path: Path | None) -> None:
    versions = {
        "whynan": __version__,
        "torch": str(sys.modules["torch"].__version__),
        "python": platform.python_version(),
    }
    whole = report.Report(
        findings=tuple(session.findings),
        notes=tuple(session.notes),
        command=command,
        versions=versions,
        history=session.history,
    )
    for path, save in ((json_path, report.save), (html_path, html.save)):
        try:
            if path:
                save(whole, path)
        except OSError as error:
            say(f"could not write {path}: {error.strerror}")


def _die_of_interrupt() -> None:
    """Python ends by the signal itself after Ctrl-C, so that a calling shell loop stops too."""
    sys.excepthook = lambda *_: None
    raise KeyboardInterrupt
