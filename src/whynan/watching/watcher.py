"""What `guard`, `watch` and the callbacks share: a monitor, and the policy for its failures."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch

from whynan.distributed.print_once import claim_printing
from whynan.distributed.store import own_rank
from whynan.errors import NonFiniteError
from whynan.reports.printing import print_finding
from whynan.reports.text import say
from whynan.results.finding import Finding
from whynan.results.history import History
from whynan.session import debugger
from whynan.torch_internals.compiling import never_compiled
from whynan.torch_internals.dispatch import untraced
from whynan.watching import accounts, loading
from whynan.watching.capsule import StepSaver
from whynan.watching.failure import Failure, hints_at_a_fault
from whynan.watching.monitor import Monitor
from whynan.watching.parts import Parts
from whynan.watching.policy import Policy
from whynan.watching.progress import Progress, progress_of
from whynan.watching.replay import Replay

Run = Callable[[Any], object]
"""Runs one pass again, given its batch."""


class Results:
    """What a run has shown so far. Everything that watches the same optimizer shares it."""

    _progress: Progress

    @property
    def findings(self) -> list[Finding]:
        """One for each distinct origin."""
        return list(self._progress.findings)

    @property
    def skipped(self) -> int:
        """How many steps were dropped."""
        return self._progress.skipped

    @property
    def history(self) -> History:
        """The loss, the learning rate and each layer's magnitudes over the steps."""
        return self._progress.recorder.history()


class _Enough(BaseException):
    """Cuts a replay short. It is no Exception, so that the step's own handlers let it pass."""


def _cut_short() -> NoReturn:
    raise _Enough


class Watcher:
    """An owner that can call the step uses `begin`, `monitor.end` and `resolve`. `Loop` serves the others."""

    def __init__(self, parts: Parts, policy: Policy, progress: Progress | None = None) -> None:
        """Without `progress`, it carries on from the last watcher of the same optimizer."""
        self.policy = policy
        self.progress = progress or progress_of(parts, policy)
        self.monitor = Monitor(parts, self.progress)
        self._debugged: Failure | None = None
        self._saver = StepSaver(self.monitor, policy)

    @never_compiled
    def begin(self, batch: Any, indices: list[Any] | None = None) -> None:
        if (other := self.progress.active) is not None:  # a loop was left, and its iterator lives on
            other(None, may_raise=False)
        self.monitor.begin(batch, indices, lenient=self.policy.on_failure == "skip")
        self.progress.active = self.abandon

    def may_skip(self, failure: Failure) -> bool:
        within_limit = self.progress.skipped_in_a_row < self.policy.max_skips
        return self.policy.on_failure == "skip" and failure.can_be_skipped and within_limit

    @never_compiled
    def resolve(self, failure: Failure, run: Run) -> None:
        """Replay a failed step, and then skip it or stop."""
        replay, hindrance = self._replay_by_calling(failure, run)
        self._settle(failure, self.conclude(failure, replay, hindrance))

    @never_compiled
    def resolve_exception(self, error: BaseException, run: Run) -> bool:
        """End a pass that raised. True if bad values were behind the exception and the step is skipped."""
        peers = self.monitor.peers
        if stopped := peers.stopped_elsewhere(error):
            self.abandon(stopped, may_raise=False)
            raise stopped from None
        # Other processes would not join a replay, and one that ran out of memory would do so again.
        needs_others = not peers.alone and (self.monitor.has_trained or peers.has_communicated)
        if needs_others or not _may_be_numerical(error):
            self.abandon(error, may_raise=False)
            return False
        assert isinstance(error, Exception)
        if (failure := self.monitor.interrupt(error)) is None:
            return False
        replay, hindrance = self._replay_by_calling(failure, run)
        if failure.symptom.kind == "exception" and replay is not None and not replay.findings:
            self.report(replay.own_tests)  # the exception is the program's own business
            return False
        self._settle(failure, self.conclude(failure, replay, hindrance))
        return True

    def abandon(self, error: BaseException | None, *, may_raise: bool) -> None:
        """End a pass that cannot be replayed, and say what was seen of it."""
        failure = self.monitor.interrupt(error if error and _may_be_numerical(error) else None)  # type: ignore[arg-type]
        if isinstance(error, NonFiniteError):  # a surrounding trace, or whynan.check, has said it all
            self._record(error.findings)
            return
        if failure is None:
            return
        if failure.symptom.kind == "exception" and not (failure.spoiled or hints_at_a_fault(error)):
            return
        if error is None and self.may_skip(failure):
            self.skip(failure)
            return
        ending = f"in {type(error).__name__}" if error else "there, by break or by an exception"
        reason = f"A replay needs another turn of the loop, and the loop ended {ending}"
        if error and failure.is_solitary:
            reason = f"Rank {own_rank()} raised, and a replay's collectives would need every rank"
        findings = self.account_for(failure, None, reason)
        if may_raise:
            self.stop(failure, findings)
        self.report(findings)

    def replay(self, failure: Failure, on_end: Callable[[], object]) -> Replay:
        def end() -> None:
            if replay.findings:  # the step's own frames are still there to look at
                self._debug(failure, replay.findings)
            on_end()

        replay = Replay(self.monitor, failure, self.policy.settings, end, self._saver.remedies)
        return replay

    def conclude(
        self, failure: Failure, replay: Replay | None, hindrance: str | None = None
    ) -> list[Finding]:
        """The findings that all processes agree on. `hindrance` says what broke the replay off."""
        findings, peers = self.account_for(failure, replay, hindrance), self.monitor.peers
        if not self.may_skip(failure):
            findings = [loading.traced_to_data_set(each, failure, self.policy.settings) for each in findings]
        if failure.spoiled:
            findings = [dataclasses.replace(finding, rank=own_rank()) for finding in findings]
        if hindrance and replay and not peers.alone:  # the others may be waiting for the rest of its replay
            failure.is_solitary = True
        return findings if failure.is_solitary else peers.choose(findings)

    def account_for(self, failure: Failure, replay: Replay | None, hindrance: str | None) -> list[Finding]:
        return self._saver.add(self._account_for(failure, replay, hindrance), failure)

    def _account_for(self, failure: Failure, replay: Replay | None, hindrance: str | None) -> list[Finding]:
        with untraced():
            history = self.progress.recorder.history()
            if failure.spoiled:
                return [accounts.spoiled_weight(failure, self.monitor.parts, history)]
            if failure.past_repair:
                return []
            if replay is not None and replay.findings:
                return [_in_context(finding, failure, replay) for finding in replay.findings]
            if hindrance:
                return [accounts.not_replayed(failure, hindrance, history)]
            if replay is not None and replay.ran_compiled_code:
                return [accounts.only_compiled(failure)]
            return [accounts.not_reproduced(failure, history)]

    def skip(self, failure: Failure, findings: Iterable[Finding] = ()) -> None:
        if not (findings := list(findings)):
            self._saver.save_unexplained(failure)
        self.monitor.undo()
        self.progress.skipped += 1
        self.progress.skipped_in_a_row += 1
        note = "The step was skipped. Later steps that fail in the same way are only counted."
        fresh = self._record(findings)
        for finding in fresh if not self.progress.is_traced else ():  # a trace has printed its own
            self._show(finding.noted(note))
        count = self.progress.skipped
        if not fresh and count == 10 ** (len(str(count)) - 1) and self.monitor.peers.speaks:
            option = "--on-failure raise" if self.progress.from_command_line else 'on_failure="raise"'
            with untraced():
                clue = next(accounts.bad_inputs(failure.passes), f"With {option} it is explained.")
            tally = f"Skipped so far: {count:,}; the next message comes at {10 * count:,}."
            words = [f"skipped step {failure.step}, because {failure.symptom.text}.", tally]
            say(" ".join(words if self.progress.findings else [words[0], clue, tally]))

    def stop(self, failure: Failure, findings: list[Finding]) -> NoReturn:
        if self.policy.on_failure == "skip" and failure.can_be_skipped:
            limit = "the limit of --on-failure skip" if self.progress.from_command_line else "max_skips"
            note = f"Stopped, with {self.progress.skipped_in_a_row} steps in a row skipped already ({limit})."
            findings = [findings[0].noted(note), *findings[1:]]
        self.progress.skipped_in_a_row = 0
        self._record(findings)
        self._debug(failure, findings)
        if failure.passes:
            self.monitor.undo()
        error = self.monitor.peers.error(findings, lambda agreed: self._announce(failure, agreed))
        if error.was_printed:
            self._record(error.findings)
            self.progress.shown.update(finding.key for finding in error.findings)
        raise error from failure.error

    def _announce(self, failure: Failure, findings: list[Finding]) -> None:
        if self._debugged is not failure:
            print_finding(*findings)

    def report(self, findings: Iterable[Finding]) -> None:
        """Print findings where no exception can be raised."""
        for finding in self._record(findings):
            self._show(finding)

    def _replay_by_calling(self, failure: Failure, run: Run) -> tuple[Replay | None, str | None]:
        if failure.past_repair or failure.obstacle:
            return None, failure.obstacle
        replay = self.replay(failure, _cut_short)
        try:
            with contextlib.suppress(_Enough), replay:
                for batch in replay.batches():
                    run(batch)
        except Exception as error:
            return replay, f"The replay raised {error!r}"
        return replay, None

    def _settle(self, failure: Failure, findings: list[Finding]) -> None:
        if not self.may_skip(failure):
            self.stop(failure, findings)
        self.skip(failure, findings)

    def _record(self, findings: Iterable[Finding]) -> list[Finding]:
        """Keep the findings of origins not met before, and return those."""
        seen = {finding.key for finding in self.progress.findings}
        fresh = [finding for finding in findings if finding.key not in seen]
        self.progress.findings += fresh
        return fresh

    def _debug(self, failure: Failure, findings: list[Finding]) -> None:
        if self.policy.on_failure == "pdb" and self._debugged is not failure:
            self._debugged = failure
            if [finding for finding in findings if self._show(finding)]:
                with untraced():
                    debugger.here(self.policy.settings)

    def _show(self, finding: Finding) -> bool:
        """Print a finding, unless another rank does."""
        self.progress.shown.add(finding.key)
        if is_ours := claim_printing(finding):
            print_finding(finding)
        return is_ours


def _in_context(finding: Finding, failure: Failure, replay: Replay) -> Finding:
    if finding.rank not in (None, own_rank()):  # this rank's batch has nothing to do with it
        return finding
    return loading.with_indices_noted(accounts.in_context(finding, failure), replay.indices)


def _may_be_numerical(error: BaseException) -> bool:
    unrelated = NonFiniteError, torch.OutOfMemoryError, MemoryError, StopIteration, OSError
    return isinstance(error, Exception) and not isinstance(error, unrelated)
