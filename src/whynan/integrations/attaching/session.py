"""The session of `whynan run --watch`: what to attach to, and what came of it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import TracebackType
from typing import Any, Self

from whynan.distributed.print_once import claim_printing, say_once
from whynan.errors import NonFiniteError
from whynan.integrations.attaching.discovery import Discovery
from whynan.integrations.attaching.imports import after_imports
from whynan.integrations.attaching.loops import Loops
from whynan.integrations.callbacks import Callback
from whynan.reports.printing import print_finding
from whynan.results.finding import Finding, distinct
from whynan.results.history import History
from whynan.session.settings import Settings
from whynan.torch_internals.patching import Function, Patches
from whynan.torch_internals.samplers import intercept_batches, with_indices
from whynan.watching import progress
from whynan.watching.failure import hints_at_a_fault
from whynan.watching.policy import OnFailure, Options, Policy

PATIENCE = 10
"""Optimizer steps outside any loop, before it says that it has found none."""
_LIGHTNINGS = ("lightning.pytorch", "pytorch_lightning")
_WAYS_OUT = "Run it without --watch to trace every op, or put whynan.watch or whynan.guard around the step."


class Attachment:
    """Watches whatever training the `with` block does through Trainer, Lightning or a DataLoader."""

    def __init__(self, on_failure: OnFailure, settings: Settings, others_train: Callable[[], bool]) -> None:
        """If `others_train`, it is no news that this process did not."""
        self.notes: list[str] = []
        self.may_print: Callable[[Finding], bool] = lambda finding: True
        """Is asked once about each origin, so that sibling processes need not all print it."""
        self._options = Options(
            on_failure=on_failure,
            user_code=tuple(settings.user_code),
            evidence_budget=settings.evidence_budget,
            capsule=settings.capsule,
        )
        self._others_train = others_train
        self._discovery = Discovery()
        self._loops = Loops(Policy.of(**self._options), self._discovery, self._may_watch_loops)
        self._loops.progress.from_command_line = True
        self._runs = [self._loops.progress]
        self._patches = Patches()
        self._process = os.getpid()
        self._frameworks_running = 0
        self._has_attached = False
        self._watches_itself = False
        self._unwatched = 0

    @property
    def findings(self) -> list[Finding]:
        return distinct(finding for run in self._runs for finding in run.findings)

    @property
    def history(self) -> History:
        """That of the first training that failed, or else of the longest."""
        return max(self._runs, key=lambda run: (bool(run.findings), run.recorder.step)).recorder.history()

    def print_new(self, findings: Iterable[Finding]) -> bool:
        """Print those of `findings` that have not been printed, and say whether there were any."""
        shown = {key for run in self._runs for key in run.shown}
        fresh = [finding for finding in distinct(findings) if finding.key not in shown]
        self._runs[0].shown.update(finding.key for finding in fresh)
        if new := [finding for finding in fresh if claim_printing(finding) and self.may_print(finding)]:
            print_finding(*new)
        return bool(new)

    def print_stop(self, findings: Sequence[Finding]) -> None:
        """Say why the run stops, without repeating a report."""
        was_shown = any(findings[0].key in run.shown for run in self._runs)
        if not self.print_new(findings) and was_shown and findings[0].symptom:
            limit = "".join(f" {note}" for note in findings[0].notes if "in a row skipped" in note)
            say_once(f"stopped, because {findings[0].symptom.text}. Its origin is reported above.{limit}")

    def __enter__(self) -> Self:
        actions: dict[str, Callable[[Any], None]] = {
            "transformers.trainer": self._attach_to_trainer,
            "accelerate.data_loader": self._attach_to_accelerate,
        }
        for package in _LIGHTNINGS:
            actions[f"{package}.trainer.trainer"] = self._attach_to_lightning
        with contextlib.ExitStack() as exits:
            exits.callback(self._patches.undo)
            intercept_batches(self._patches, self._loops.fetch)
            exits.enter_context(self._discovery.installed(self._on_update))
            exits.enter_context(after_imports(actions))
            progress.observers.append(self._on_progress)
            exits.callback(progress.observers.remove, self._on_progress)
            self._exits = exits.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._exits:
            if os.getpid() == self._process:
                stopped = next(filter(None, (run.peers.stopped_elsewhere(error) for run in self._runs)), None)
                self._loops.leave(stopped or error)
                self._sum_up(stopped or error)
                if stopped:
                    raise stopped from None

    def _sum_up(self, error: BaseException | None) -> None:
        if self.findings or isinstance(error, NonFiniteError | KeyboardInterrupt):
            pass
        elif isinstance(error, Exception):
            self._note_exception(error)
        elif not self._has_attached and (self._unwatched or not self._others_train()):
            self._note_nothing_found()
        elif self._has_attached and self._unwatched:
            self._note(f"{self._unwatched:,} optimizer steps were outside any loop that --watch could check.")
        if skipped := sum(run.skipped for run in self._runs):
            self._note(f"skipped {skipped:,} step{'s' * (skipped > 1)} in all.")

    def _note_exception(self, error: Exception) -> None:
        is_suspect = hints_at_a_fault(error)
        if not (self._has_attached or self._loops.has_begun) and (is_suspect or self._unwatched):
            self._note_nothing_found()
        elif is_suspect:
            seen = "a NaN, an Inf or an in-place write may be behind this exception, but"
            if self._loops.bad_inputs:
                seen = f"this exception followed a bad batch: {self._loops.bad_inputs}"
            self._note(
                f"{seen} --watch cannot replay the step that raised it. "
                "Run it without --watch to trace every op."
            )

    def _note_nothing_found(self) -> None:
        self._note(
            "--watch found nothing to attach to, so nothing is checked. It looks for a Trainer, Lightning, "
            f"or a loop over a DataLoader that steps an optimizer. {_WAYS_OUT}"
        )

    def _note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)
            say_once(message)

    def _on_progress(self, run: progress.Progress) -> None:
        self._runs.append(run)
        run.from_command_line = bool(self._frameworks_running) and self._options["on_failure"] == "skip"
        if not self._frameworks_running:  # the program uses guard or watch, and knows best
            self._has_attached = self._watches_itself = True
            self._loops.leave()

    def _on_update(self) -> None:
        if self._frameworks_running or self._watches_itself or os.getpid() != self._process:
            return
        if self._loops.is_watching:
            self._has_attached = True
            return
        self._unwatched += 1
        if self._unwatched == PATIENCE and not self._has_attached:
            self._note_nothing_found()

    def _may_watch_loops(self) -> bool:
        return not (self._frameworks_running or self._watches_itself)

    # The libraries, each as soon as it is imported.

    def _attach_to_trainer(self, module: Any) -> None:
        def callback() -> Callback:
            from whynan.integrations.transformers import WatchCallback

            return WatchCallback(log=False, **self._options)

        self._lend_callback(module.Trainer, "train", lambda trainer: trainer.callback_handler, callback)

    def _attach_to_lightning(self, module: Any) -> None:
        def callback() -> Callback:
            from whynan.integrations.lightning import WatchCallback

            return WatchCallback(log=False, **self._options)

        self._lend_callback(module.Trainer, "fit", lambda trainer: trainer, callback)

    def _lend_callback(
        self, kind: type, method: str, holder_of: Callable[[Any], Any], make: Callable[[], Callback]
    ) -> None:
        def wrap(train: Function) -> Function:
            def wrapper(trainer: Any, *args: Any, **kwargs: Any) -> Any:
                self._loops.leave()
                holder, callback = holder_of(trainer), make()
                if not any(isinstance(each, Callback) for each in holder.callbacks):
                    holder.callbacks.insert(0, callback)  # ahead of those that save checkpoints
                self._has_attached = True
                self._frameworks_running += 1
                try:
                    return train(trainer, *args, **kwargs)
                finally:
                    self._frameworks_running -= 1
                    callback._detach()
                    holder.callbacks[:] = [each for each in holder.callbacks if each is not callback]

            return wrapper

        self._patches.wrap(kind, method, wrap)

    def _attach_to_accelerate(self, module: Any) -> None:
        """A prepared loader reads one batch ahead, so the DataLoader inside it is too early to ask."""

        def watched(batches: Iterator[Any]) -> Iterator[Any]:
            def indexed() -> Iterator[Any]:  # lazily, so that even its first batch is read within `fetch`
                yield from with_indices(lambda: batches)

            source = indexed()
            with contextlib.suppress(StopIteration):
                while True:
                    yield self._loops.fetch(source, source.__next__)

        def wrap(iterate: Function) -> Function:
            return lambda loader: watched(iterate(loader)) if self._may_watch_loops() else iterate(loader)

        for kind in (module.DataLoaderShard, module.DataLoaderDispatcher):
            self._patches.wrap(kind, "__iter__", wrap)
