"""`whynan.trace`: what to do about each finding."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from types import TracebackType
from typing import Literal, Self

from whynan.distributed.print_once import claim_printing, mark_printed, say_once, warn_once
from whynan.distributed.stopping import Stop
from whynan.errors import NonFiniteError, hide_own_frames
from whynan.recording.attached import attached
from whynan.recording.recorder import Recorder, Sink
from whynan.reports.printing import print_finding
from whynan.reports.text import say
from whynan.results.finding import Finding, distinct
from whynan.results.history import History
from whynan.session import debugger
from whynan.session.inquiry import Inquiry
from whynan.session.settings import DEFAULT_EVIDENCE_BUDGET, Settings

OnFailure = Literal["raise", "warn", "pdb"]


class Trace:
    """The context manager that `trace` returns."""

    def __init__(self, on_failure: OnFailure, settings: Settings, writer: Sink | None = None) -> None:
        if on_failure not in ("raise", "warn", "pdb"):
            raise ValueError(f"on_failure must be 'raise', 'warn' or 'pdb', not {on_failure!r}")
        self.may_print: Callable[[Finding], bool] = lambda finding: True
        """Is asked once about each origin, so that sibling processes need not all print it."""
        self._on_failure = on_failure
        self._settings = settings
        self._inquiry = Inquiry(settings)
        self._writer = writer
        self._recorder = Recorder(sink=writer)
        self._running = False
        self._printed: set[object] = set()
        self._to_debug: set[object] = set()
        self._agreed: Sequence[Finding] = ()
        """The findings that all ranks stopped for."""

    @property
    def findings(self) -> list[Finding]:
        """One for each distinct origin, those that would stop a run first."""
        return distinct([*self._agreed, *self._inquiry.findings])

    @property
    def notes(self) -> list[str]:
        """What whynan changed or could not do."""
        return list(self._inquiry.notes)

    @property
    def history(self) -> History:
        """The magnitudes of the optimizer steps taken so far."""
        return self._recorder.history()

    def __enter__(self) -> Self:
        if self._running:
            raise RuntimeError("this trace is already running; call whynan.trace() again for another")
        self._recorder = Recorder(sink=self._writer, on_alert=warn_once, user_code=self._settings.user_code)
        self._stop, self._agreed = Stop(), ()
        self._inquiry = Inquiry(
            self._settings,
            history=self._recorder.history,
            on_findings=self._respond,
            on_note=say_once,
            on_collective=self._stop.enrol,
        )
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._inquiry)
            stack.enter_context(attached(self._recorder))
            self._leave = stack.pop_all()
        self._running = True
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._running = False
        try:
            self._leave.__exit__(kind, error, traceback)
            self._respond_to_exception(error, traceback)
            if isinstance(error, NonFiniteError):
                hide_own_frames(error)
        except NonFiniteError as own:
            hide_own_frames(own)
            raise
        finally:
            self._stop.withdraw()

    def _respond_to_exception(self, error: BaseException | None, traceback: TracebackType | None) -> None:
        if stopped_elsewhere := self._stop.behind(error):
            self._accept(stopped_elsewhere)
            raise stopped_elsewhere from None
        if findings := self._inquiry.behind_exception:
            if self._on_failure == "raise":
                raise self._error(findings) from error
            self.print_new(findings)
            if self._on_failure == "pdb":
                debugger.after(traceback, self._settings)

    def print_new(self, findings: Iterable[Finding]) -> bool:
        """Print those of `findings` that have not been printed, and say whether there were any."""
        new = []
        for finding in findings:
            if finding.key not in self._printed:
                self._printed.add(finding.key)
                new += [finding] if claim_printing(finding) and self.may_print(finding) else []
        if new:
            print_finding(*new)
        self._to_debug.update(finding.key for finding in new)
        return bool(new)

    def print_stop(self, findings: Sequence[Finding]) -> None:
        """Say why the run stops, without repeating a report."""
        if not self.print_new(findings) and findings[0].symptom:
            say(f"stopped, because {findings[0].symptom.text}. Its origin is reported above.")

    def _error(self, findings: list[Finding]) -> NonFiniteError:
        if error := self._stop.agree(findings, self.print_stop):
            self._accept(error)
            self._printed.update(finding.key for finding in findings)
            return error
        return NonFiniteError(*findings, history=self.history if findings[0].divergence else None)

    def _accept(self, agreed: NonFiniteError) -> None:
        """Take on the findings that the ranks stop for, which one of them has printed."""
        self._agreed = agreed.findings
        mark_printed(finding for finding in agreed.findings if finding.key not in self._printed)
        self._printed.update(finding.key for finding in agreed.findings)

    def _respond(self, findings: list[Finding], stops: bool) -> None:
        if stops and self._on_failure == "raise":
            raise self._error(findings)
        self.print_new(findings)
        # Of several ranks, the one that printed opens the debugger. The others wait in their next collective.
        if stops and self._on_failure == "pdb" and findings[0].key in self._to_debug:
            self._to_debug.remove(findings[0].key)
            if not debugger.here(self._settings):
                raise self._error(findings)


def trace(
    *,
    on_failure: OnFailure = "raise",
    user_code: Iterable[str] = (),
    evidence_budget: int = DEFAULT_EVIDENCE_BUDGET,
    capsule: str | os.PathLike[str] | None = None,
    writer: Sink | None = None,
) -> Trace:
    """Watch every op in a `with` block, and explain the first NaN or Inf that matters.

    Args:
        on_failure: "raise" a `NonFiniteError`; "warn" once per origin and go on; or open "pdb".
        user_code: installed packages whose lines should count as your own.
        evidence_budget: how many bytes of recent operands to keep for explanations.
        capsule: a folder in which to save a reproduction of each failure.
        writer: a TensorBoard writer, or a function of (scalars, step), to send the history to.

    No finding does not mean that no NaN was made: harmless ones, such as masks, are ignored.
    """
    return Trace(on_failure, Settings(user_code, evidence_budget, capsule), writer)
