"""One process of a program under `whynan run`: the first, or one that the program started."""

from __future__ import annotations

import argparse
import contextlib
import functools
import multiprocessing
import os
import platform
import shlex
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from whynan import __version__, faults
from whynan.cli import FOUND
from whynan.errors import NonFiniteError
from whynan.reports.printing import print_finding
from whynan.reports.text import say
from whynan.results.finding import Finding, distinct
from whynan.results.report import Report
from whynan.runner import ProgramError, exit_status
from whynan.runner.caught_errors import noticing_printed_errors
from whynan.runner.child_reports import ChildReports
from whynan.runner.children import Supervisor, supervised
from whynan.runner.report_files import ReportFiles
from whynan.torch_internals.import_hook import after_torch_is_imported, remembering_sources
from whynan.tracebacks import PLAIN_TRACEBACKS

if TYPE_CHECKING:
    from whynan.distributed.shutdown import Outlet
    from whynan.session.session import Session


def _new_session(arguments: argparse.Namespace) -> Session:
    from whynan.session.options import DEFAULT_EVIDENCE_BUDGET, Options
    from whynan.session.session import Session

    own_package = [arguments.program[0].partition(".")[0]] if arguments.is_module else []
    mebibytes = arguments.evidence_budget
    options = Options(
        on_failure=arguments.on_failure,
        user_code=(*arguments.user_code, *own_package),
        evidence_budget=DEFAULT_EVIDENCE_BUDGET if mebibytes is None else mebibytes << 20,
        capsule=arguments.capsule and Path(arguments.capsule),
        whole_program=arguments.whole_program and not arguments.watch,
        from_command_line=True,
        program=shlex.join(["-m"] * arguments.is_module + arguments.program),
        trace_from=arguments.trace_from,
    )
    return Session(options)


class SupervisedProcess:
    """Runs one process's main function, and starts its session once it imports torch."""

    def __init__(self, arguments: argparse.Namespace, parent: ChildReports | None = None) -> None:
        self.session: Session | None = None
        """Until the program imports torch, there is none."""
        self.ending: BaseException | None = None
        """The exception that ended the program."""
        self.drafts = ReportFiles(*(path and Path(path) for path in (arguments.json, arguments.html)))
        """The files that are rewritten at each new finding."""
        self._arguments = arguments
        self._parent = parent
        self._children: ChildReports | None = None
        self._notes: list[str] = []
        self._pid = os.getpid()
        self._drafting = threading.RLock()
        self._drafted: dict[object, Finding] = {}
        self._printed_by_program: set[object] = set()
        self._is_finish_pending = False
        self._until_closed = contextlib.ExitStack()

    def run(self, main: Callable[[], object]) -> None:
        self._until_closed.enter_context(noticing_printed_errors(self._count_as_printed))
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(PLAIN_TRACEBACKS.held())
                stack.enter_context(remembering_sources())
                stack.enter_context(supervised(self))
                with after_torch_is_imported(lambda: self._begin(stack)):
                    main()
        except ProgramError:
            raise
        except BaseException as error:
            self.ending = error
        if not (self.session or self.ending or self._children or self._parent or self._notes):
            self._note("the program never imported torch, so there was nothing to trace")

    def _begin(self, stack: contextlib.ExitStack) -> None:
        try:
            session = _new_session(self._arguments)
            session.on_findings = self._save_new
            if self._parent:
                session.may_print = self._parent.claim_printing
            if self._arguments.watch:
                from whynan.integrations.attaching import Attachment

                stack.enter_context(Attachment(session, self._others_train))
            else:
                from whynan.session.traces import Trace

                stack.enter_context(Trace(session))
            self.session = session
        except Exception as error:
            self._note(f"could not start ({faults.describe(error)}), so the program runs untraced")

    def _others_train(self) -> bool:
        """Return whether the training may be the business of another of the program's processes."""
        if self._children is None:
            return self._parent is not None
        left = self._children.add_to(Report(findings=()))
        return bool(left.findings or left.notes or (left.history and left.history.steps))

    def _note(self, message: str) -> None:
        if message not in self._notes:
            self._notes.append(message)
            say(message)

    def _count_as_printed(self, findings: Sequence[Finding]) -> None:
        self._printed_by_program.update(finding.key for finding in findings)
        if self.session:
            self.session.count_as_printed(findings)

    def _save_new(self, findings: Sequence[Finding]) -> None:
        """Put the report on disk if any of `findings` is new. A symptom that repeats costs only a lookup."""
        if os.getpid() != self._pid:  # A forked child has inherited this session.
            return
        with self._drafting:
            new = [finding for finding in findings if finding.key not in self._drafted]
            self._drafted.update((finding.key, finding) for finding in new)
            if self._parent:
                new = [finding for finding in new if not self._parent.is_saved(finding)]
            try:
                if new:
                    self._save_draft()
            except Exception as error:
                self._note(f"could not save a finding before the end of the run ({faults.describe(error)})")

    def _save_draft(self) -> None:
        if folder := self._parent or self._children:
            folder.save_draft(self._own_report(), self.drafts, is_first_process=self._parent is None)
        elif self.drafts:
            from whynan.distributed.shutdown import write_draft

            own = self._own_report()
            write_draft(own.findings, self._outlet(own, self.drafts))

    def conclude(self) -> int:
        """Print the program's own exception, then the findings not yet shown. Return the exit status."""
        ending, session = self.ending, self.session
        if self._children and getattr(ending, "exit_code", None) == FOUND and self.report().findings:
            return FOUND  # torch.multiprocessing.spawn has seen a child stop, which has said why.
        if not isinstance(ending, NonFiniteError):
            status = exit_status(ending)
            if session:
                session.print_new(session.findings)
            self._print_for_children()
            return status
        exit_status(ending.__cause__)
        if session is None:
            if ending.finding.key not in self._printed_by_program:
                print(ending, file=sys.stderr)
        elif not ending.was_printed:
            session.print_stop([*ending.findings, *session.findings])
        return FOUND

    def _print_for_children(self) -> None:
        """Print the findings whose errors were raised in a child, and then caught and not shown."""
        if self._children:
            shown = self._printed_by_program | (self.session.printed_here if self.session else set())
            for finding in self._children.add_to(Report(findings=())).findings:
                if finding.key not in shown and self._children.claim_printing(finding):
                    print_finding(finding)

    def report(self) -> Report:
        """Return this process's report, joined with those of its children."""
        own = self._own_report()
        return self._children.add_to(own) if self._children else own

    def _own_report(self) -> Report:
        session = self.session
        stopping = self.ending.findings if isinstance(self.ending, NonFiniteError) else ()
        findings = distinct([*(session.findings if session else ()), *self._drafted.values()])
        known = {finding.key for finding in findings}
        versions = {"whynan": __version__, "torch": getattr(sys.modules.get("torch"), "__version__", "")}
        return Report(
            findings=(*(finding for finding in stopping if finding.key not in known), *findings),
            notes=(*self._notes, *(session.all_notes if session else ())),
            unchecked=tuple(session.unchecked.values()) if session else (),
            command=shlex.join(self._arguments.program),
            versions={**{k: str(v) for k, v in versions.items() if v}, "python": platform.python_version()},
            history=session.history if session else None,
        )

    def finish(self, destination: ReportFiles) -> bool:
        """Write the final report, on one rank if there are several. Return whether to exit with FOUND."""
        if self._has_running_children():
            return self._finish_after_children(destination)
        if self._children:
            self._children.end_drafts()
        whole = self.report()
        if self.session is None:
            destination.write(whole)
            return bool(whole.findings)
        from whynan.distributed.shutdown import finish

        return finish(whole.findings, self.ending, self._outlet(whole, destination) if destination else None)

    def _has_running_children(self) -> bool:
        """Return whether python will wait for a child process as it exits."""
        return bool(self._children) and any(not child.daemon for child in multiprocessing.active_children())

    def _finish_after_children(self, destination: ReportFiles) -> bool:
        """Put off the final report until python, as it exits, has joined the children that still run."""
        from multiprocessing.util import Finalize

        def finish() -> None:
            self._is_finish_pending = False
            self._print_for_children()
            self.finish(destination)
            self.close()

        self._save_draft()
        self._is_finish_pending = True
        Finalize(None, finish, exitpriority=-1)  # Those with a negative priority run after the joins.
        return bool(self.report().findings)

    def _outlet(self, whole: Report, destination: ReportFiles) -> Outlet:
        from whynan.distributed.shutdown import Outlet

        def write(findings: Sequence[Finding], is_complete: bool) -> None:
            # Ranks that are this process's children leave the final report to it.
            is_complete |= self._children is not None
            destination.write(replace(whole, findings=tuple(findings), complete=is_complete))

        return Outlet(write, destination.is_untouched)

    def hand_over(self) -> None:
        """End a child's part, by leaving its report for the first process."""
        if self._parent and self.session:
            from whynan.distributed.shutdown import finish
            from whynan.distributed.store import own_rank

            report = self.report()
            self.session.count_as_printed(filter(self.session.was_printed, report.findings))
            self._parent.leave(report, own_rank(), stopped=isinstance(self.ending, NonFiniteError))
            finish(report.findings, self.ending, None)

    def close(self) -> None:
        self._until_closed.close()
        if self._children and not self._is_finish_pending:
            self._children.remove()

    # What `supervised` asks for, as the program starts a process.

    def supervisor(self) -> Supervisor | None:
        if self.session is not None:
            from whynan.distributed.store import own_rank

            if own_rank() is not None:  # a rank's helper would be taken for the rank itself
                return None
        elif "TORCHELASTIC_RUN_ID" in os.environ:
            return None
        reports = self._reports_folder()
        return functools.partial(_supervise_child, reports, vars(self._arguments)) if reports else None

    def command(self) -> list[str]:
        reports = self._reports_folder()
        return ["-m", "whynan", "run", "--child-of", str(reports.folder)] if reports else []

    def note_untraced(self, command: str) -> None:
        self._note(
            f"cannot trace the ranks that `{command[:80]}` starts. "
            "Put whynan inside the launcher, as in: torchrun --nproc-per-node 2 -m whynan run train.py"
        )

    def _reports_folder(self) -> ChildReports | None:
        if self._parent is None and self._children is None:
            try:
                self._children = ChildReports.create(vars(self._arguments))
                # A child's drafts are built on this process's report, which needs no new version yet.
                self._children.save_draft(self._own_report(), ReportFiles(None, None), is_first_process=True)
            except OSError as error:
                self._note(f"cannot trace the processes that the program starts: {error}")
        return self._parent or self._children


def _supervise_child(parent: ChildReports, options: dict[str, object], main: Callable[[], object]) -> None:
    """Run a child's main function.

    It ends as it would have, since a failing status has its siblings killed.
    """
    # It has its parent's tensors, or has imported the script anew.
    child = SupervisedProcess(argparse.Namespace(**{**options, "whole_program": False}), parent)
    child.run(main)
    is_stopped = isinstance(child.ending, NonFiniteError)
    if is_stopped:
        child.conclude()
    child.hand_over()
    child.close()
    if child.ending is not None:
        raise SystemExit(FOUND) if is_stopped else child.ending
