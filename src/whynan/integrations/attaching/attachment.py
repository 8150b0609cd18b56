"""What `whynan run --watch` attaches to, and what it says where it found nothing."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from importlib import import_module
from types import TracebackType
from typing import Any, Self

from torch.optim import Optimizer

from whynan.errors import NonFiniteError
from whynan.events.listener import Listener, Update
from whynan.events.loaders import with_indices
from whynan.events.subscriptions import subscribed
from whynan.integrations.attaching.loops import LoaderLoops
from whynan.integrations.callbacks import Callback
from whynan.session.session import Session
from whynan.symptoms import policy
from whynan.torch_internals.dispatch import untraced
from whynan.torch_internals.import_hook import after_imports
from whynan.torch_internals.patch_table import Patch
from whynan.torch_internals.patching import Function, Patches
from whynan.watching.run import WatchedRun, on_new_run

PATIENCE = 10
"""After so many updates outside any loop, it says that it has found none."""
_WAYS_OUT = "Run it without --watch to trace every op, or put whynan.watch or whynan.guard around the step."


class Attachment(Listener):
    """Watches whatever training the `with` block does through Trainer, Lightning or a DataLoader."""

    def __init__(self, session: Session, others_train: Callable[[], bool]) -> None:
        """If `others_train` says so, it is no news that this process did not train."""
        self._session = session
        self._others_train = others_train
        self._loops = LoaderLoops(session, self._may_watch_loops)
        self._patches = Patches()
        self._process = os.getpid()
        self._frameworks_running = 0
        self._has_attached = False
        self._watches_itself = False
        self._unwatched_updates = 0

    def __enter__(self) -> Self:
        actions: dict[str, Callable[[Any], None]] = {
            "transformers.trainer": lambda _: self._add_callback(Patch.TRAINER_TRAIN, "transformers"),
            "lightning.pytorch.trainer.trainer": lambda _: self._add_callback(
                Patch.LIGHTNING_FIT, "lightning"
            ),
            "pytorch_lightning.trainer.trainer": lambda _: self._add_callback(
                Patch.PYTORCH_LIGHTNING_FIT, "lightning"
            ),
            "accelerate.data_loader": lambda _: self._attach_to_accelerate(),
        }
        with contextlib.ExitStack() as exits:
            exits.callback(self._patches.undo)
            exits.enter_context(subscribed(self._loops))
            exits.enter_context(subscribed(self))
            exits.enter_context(after_imports(actions))
            on_new_run.append(self._adopt)
            exits.callback(on_new_run.remove, self._adopt)
            self._exits = exits.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._exits:
            if os.getpid() == self._process:
                stopped = self._session.stopped_elsewhere(error)
                self._loops.leave(stopped or error)
                self._sum_up(stopped or error)
                if stopped:
                    raise stopped from None

    def optimizer_created(self, optimizer: Optimizer) -> None:
        if self._may_watch_loops() and os.getpid() == self._process:
            with untraced():
                self._session.recorder.look_for_new_job(optimizer)

    def after_update(self, update: Update) -> None:
        self._loops.optimizer_created(update.optimizer)  # A copied or unpickled one was never constructed.
        if not self._may_watch_loops() or os.getpid() != self._process:
            return
        if self._loops.is_watching:
            self._has_attached = True
            return
        self._unwatched_updates += 1
        if self._unwatched_updates == PATIENCE and not self._has_attached:
            self._note_nothing_found()

    def _adopt(self, run: WatchedRun) -> None:
        self._session.adopt(run.session)
        if not self._frameworks_running:  # The program uses guard or watch itself.
            self._has_attached = self._watches_itself = True
            self._loops.leave()

    def _may_watch_loops(self) -> bool:
        return not (self._frameworks_running or self._watches_itself)

    # What is said at the end.

    def _sum_up(self, error: BaseException | None) -> None:
        session, unwatched = self._session, self._unwatched_updates
        if session.findings or isinstance(error, NonFiniteError | KeyboardInterrupt):
            pass
        elif isinstance(error, Exception):
            self._note_exception(error)
        elif not self._has_attached and (unwatched or not self._others_train()):
            self._note_nothing_found()
        elif self._has_attached and unwatched:
            session.note(f"{unwatched:,} optimizer steps were outside any loop that --watch could check.")
        if skipped := sum(each.skipped for each in session.family):
            session.note(f"skipped {skipped:,} {'step' if skipped == 1 else 'steps'} in all.")

    def _note_exception(self, error: Exception) -> None:
        is_suspect = policy.may_be_explained(error)
        if not (self._has_attached or self._loops.has_begun) and (is_suspect or self._unwatched_updates):
            self._note_nothing_found()
        elif is_suspect:
            seen = "a NaN, an Inf or an in-place write may be behind this exception, but"
            if self._loops.bad_inputs:
                seen = f"this exception followed a bad batch: {self._loops.bad_inputs}"
            self._session.note(
                f"{seen} --watch cannot replay the step that raised it. "
                "Run it without --watch to trace every op."
            )

    def _note_nothing_found(self) -> None:
        self._session.note(
            "--watch found nothing to attach to, so nothing is checked. It looks for a Trainer, Lightning, "
            f"or a loop over a DataLoader that steps an optimizer. {_WAYS_OUT}"
        )

    # The libraries, each as soon as it is imported.

    def _add_callback(self, patch: Patch, integration: str) -> None:
        """Give each Trainer whynan's callback for the length of its `train` or `fit`, unless it has one."""

        def wrap(train: Function) -> Function:
            def train_watched(trainer: Any, *args: Any, **kwargs: Any) -> Any:
                self._loops.leave()
                holder = getattr(trainer, "callback_handler", trainer)
                callback: Callback = import_module(f"whynan.integrations.{integration}").WatchCallback(
                    log=False
                )
                callback._options = self._session.options
                if not any(isinstance(each, Callback) for each in holder.callbacks):
                    holder.callbacks.insert(0, callback)  # It must come before those that save checkpoints.
                self._has_attached = True
                self._frameworks_running += 1
                try:
                    return train(trainer, *args, **kwargs)
                finally:
                    self._frameworks_running -= 1
                    callback._detach()
                    holder.callbacks[:] = [each for each in holder.callbacks if each is not callback]

            return train_watched

        self._patches.wrap(patch, wrap)

    def _attach_to_accelerate(self) -> None:
        """Watch a prepared loader's own iterator. It reads one batch ahead of the DataLoader inside it."""

        def watched(batches: Iterator[Any]) -> Iterator[Any]:
            def indexed() -> Iterator[
                Any
            ]:  # It is lazy, so that even the first batch is read in `next_batch`.
                yield from with_indices(lambda: batches)

            iterator = indexed()
            with contextlib.suppress(StopIteration):
                while True:
                    yield self._loops.next_batch(iterator, iterator.__next__)[0]

        def wrap(iterate: Function) -> Function:
            return lambda loader: watched(iterate(loader)) if self._may_watch_loops() else iterate(loader)

        self._patches.wrap(Patch.ACCELERATE_SHARD, wrap)
        self._patches.wrap(Patch.ACCELERATE_DISPATCHER, wrap)
