"""Watching the loops of a program that only ever asks a DataLoader for its next batch."""

from __future__ import annotations

import inspect
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from whynan import faults
from whynan.events.listener import Advance, Listener
from whynan.models import ModelFinder, parameters_of
from whynan.reports.text import say
from whynan.session.session import Session
from whynan.torch_internals.samplers import Indices
from whynan.watching.batch_copies import Arguments
from whynan.watching.loop import turns_of
from whynan.watching.run import WatchedRun
from whynan.watching.training import Training
from whynan.watching.watcher import Watcher

MAX_IDLE_BATCHES = 8
"""So many batches in a row with no backward pass are no part of a step, and are let go."""
MAX_VETOES_WHILE_WAITING = 8
"""How many updates may be vetoed while a failed step waits for its own loader to be asked again."""
_TRANSPARENT = ("whynan", "tqdm", "rich", "fastprogress")
"""Packages whose iterators hand on each batch as they get it."""


@dataclass(eq=False)
class _Feed:
    """One iterator of a DataLoader."""

    number: int
    wrapped_by: str | None
    """The program's own generator or iterator through which its batches reach the loop."""
    has_trained: bool = False
    is_alive: bool = True


_Batches = dict[_Feed, tuple[Any, Indices]]


@dataclass
class _Running:
    """The state in which a micro-batch is running. Loaders that are zipped together share one."""

    batches: _Batches
    turns: Iterator[Arguments]
    vetoes_at_first_wait: int | None = None


@dataclass
class _Replaying:
    """The state in which the loaders of a failed step answer with that step's batches again."""

    turns: Iterator[Arguments]
    unserved: dict[int, Any] = field(default_factory=dict)
    """By the feed's number, the batches of this turn that have yet to be asked for."""


class LoaderLoops(Listener):
    """Does for an unchanged loop what `whynan.watch` does, from inside the DataLoader's `__next__`.

    Nothing marks the top of the loop, so each batch that the main thread fetches begins a micro-batch, and
    the next request ends it. A request to another loader before any backward pass joins the same
    micro-batch, as with `zip`. A micro-batch that never trains, as in evaluation, is dropped. When a step
    has failed, its loaders answer their next requests with its batches, which makes the body the replay.
    """

    follows_indices = True

    def __init__(self, session: Session, may_watch: Callable[[], bool]) -> None:
        self.has_begun = False
        self.bad_inputs: str | None = None
        """What was wrong with the batch, if the last loop was left in the middle of a step."""
        self._run, self._may_watch = WatchedRun(session), may_watch
        self._home = os.getpid(), threading.get_ident()
        self._numbers = itertools.count()
        self._feeds: weakref.WeakKeyDictionary[Any, _Feed] = weakref.WeakKeyDictionary()
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        self._models = ModelFinder()
        self._is_fetching = False

        self._watcher: Watcher | None = None
        self._watched_optimizers: list[int] = []
        self._state: _Running | _Replaying | None = None
        self._step_feeds: set[_Feed] = set()
        self._idle_batches = 0

    @property
    def is_watching(self) -> bool:
        return self._state is not None

    def optimizer_created(self, optimizer: Optimizer) -> None:
        self._optimizers[optimizer] = None

    def next_batch(self, iterator: Any, advance: Advance) -> tuple[Any, Indices]:
        if not (self._is_at_home() and self._may_watch()):
            return advance()
        feed = self._feed(iterator)
        if isinstance(self._state, _Replaying):
            return self._serve(feed, advance)
        is_evaluation = not torch.is_grad_enabled() and not feed.has_trained
        if is_evaluation or self._must_wait(feed):
            return self._advance(advance)
        zipped = self._end_or_extend(feed)
        if isinstance(self._state, _Replaying):
            return self._serve(feed, advance)
        return self._fetch(feed, advance, zipped)

    def _fetch(self, feed: _Feed, advance: Advance, zipped: _Batches) -> tuple[Any, Indices]:
        """Take a new batch, and begin a micro-batch with it and those that are `zipped` with it."""
        try:
            fetched = self._advance(advance)
        except StopIteration:
            self._run_out(feed, zipped)
            if isinstance(self._state, _Replaying):
                return self._serve(feed, advance)
            raise
        self._begin({**zipped, feed: fetched})
        return fetched

    def leave(self, error: BaseException | None = None) -> None:
        """Say what was seen of a loop that will not be asked for another batch, and let go of its model."""
        watcher, state = self._watcher, self._state
        self._watcher = self._state = None
        if isinstance(state, _Replaying) and isinstance(state.turns, Generator):
            state.turns.close()
        if watcher is not None:
            self.bad_inputs = watcher.bad_inputs() if isinstance(state, _Running) else None
            feeds = state.batches if isinstance(state, _Running) and watcher.is_in_micro_batch else {}
            if feeds and (watcher.has_trained or any(feed.has_trained for feed in feeds)):
                watcher.abandon(error, may_raise=False)
            watcher.pause()
        self._step_feeds, self._idle_batches = set(), 0

    def _is_at_home(self) -> bool:
        return not self._is_fetching and (os.getpid(), threading.get_ident()) == self._home

    def _advance(self, advance: Advance) -> tuple[Any, Indices]:
        self._is_fetching = True  # A dataset or a wrapper may use a DataLoader of its own.
        try:
            return advance()
        finally:
            self._is_fetching = False

    def _feed(self, iterator: Any) -> _Feed:
        if iterator not in self._feeds:
            self._feeds[iterator] = feed = _Feed(next(self._numbers), _asking_wrapper())
            weakref.finalize(iterator, self._on_freed, feed).atexit = False
        return self._feeds[iterator]

    def _on_freed(self, feed: _Feed) -> None:
        """Notice a loop that has ended in `break` or an exception, which drops its iterator."""
        feed.is_alive = False
        if self._is_at_home() and feed in self._step_feeds:
            self._leave_if_over()

    def _leave_if_over(self) -> None:
        if not any(feed.is_alive for feed in self._step_feeds):
            self.leave()

    def _begin(self, batches: _Batches) -> None:
        """Begin a micro-batch, if the program has an optimizer by now."""
        try:
            if (watcher := self._current_watcher()) is None:
                return
            wrapper = next(filter(None, (feed.wrapped_by for feed in batches)), None)
            watcher.replay_doubt = wrapper and (
                f"Its batch came through {wrapper}, which may hold batches back or change them"
            )
            names = (
                [f"batch{count}" for count in range(1, len(batches) + 1)] if len(batches) > 1 else ["batch"]
            )
            values, indices = zip(*batches.values(), strict=True)
            arguments = Arguments((*values, tuple(feed.number for feed in batches)), {}, tuple(names))
            turns = turns_of(watcher, arguments, indices[0] if len(batches) == 1 else None)
            next(turns)
        except faults.ours(Exception) as error:
            self._may_watch = lambda: False
            self.leave()
            say(f"stopped watching, after a fault of its own ({faults.describe(error)})")
            return
        self._state, self.has_begun = _Running(batches, turns), True
        self._step_feeds = {feed for feed in self._step_feeds if feed.is_alive} | batches.keys()

    def _current_watcher(self) -> Watcher | None:
        """Return a watcher of every live optimizer, and of the models that hold their parameters."""
        if list(map(id, self._live_optimizers())) != self._watched_optimizers:
            self.leave()  # The old watcher may have been all that kept an optimizer alive.
            self._watched_optimizers = list(map(id, self._live_optimizers()))
            self._run.weights.reset()
            self._run.buffers.reset()
        if self._watcher is None and (optimizers := self._live_optimizers()):
            models = self._models.owners(
                each for optimizer in optimizers for each in parameters_of(optimizer)
            )
            self._watcher = Watcher(Training(models, optimizers), self._run.session.options, self._run)
        return self._watcher

    def _live_optimizers(self) -> list[Optimizer]:
        return [optimizer for optimizer in self._optimizers if optimizer.param_groups]

    def _must_wait(self, feed: _Feed) -> bool:
        """Return whether the step has failed, and the loader that alone can replay it may yet be asked."""
        watcher, state = self._watcher, self._state
        if watcher is None or not isinstance(state, _Running) or feed in state.batches:
            return False
        if not watcher.vetoes or watcher.options.on_failure == "skip":
            return False
        if state.vetoes_at_first_wait is None:
            state.vetoes_at_first_wait = watcher.vetoes
        if watcher.vetoes - state.vetoes_at_first_wait < MAX_VETOES_WHILE_WAITING:
            return True
        self.leave()
        return False

    def _end_or_extend(self, feed: _Feed) -> _Batches:
        """Make way for the next batch of `feed`. Return the other loaders' batches that are to go with it."""
        watcher, state = self._watcher, self._state
        if watcher is None or not isinstance(state, _Running):
            return {}
        self._state = None
        if watcher.has_trained or state.batches.keys() == {feed}:
            self._idle_batches = 0 if watcher.has_trained else self._idle_batches + 1
            for each in state.batches:
                each.has_trained |= watcher.has_trained
            self._take_turn(state.turns)
            if self._idle_batches >= MAX_IDLE_BATCHES:
                self._drop_idle_batches()
            return {}
        self._idle_batches += 1
        self._drop_idle_batches()
        return {
            other: batch for other, batch in state.batches.items() if other.is_alive and other is not feed
        }

    def _drop_idle_batches(self) -> None:
        if self._watcher is not None and not isinstance(self._state, _Replaying):
            self._watcher.retract(self._idle_batches)
        self._idle_batches = 0

    def _run_out(self, feed: _Feed, zipped: _Batches) -> None:
        if zipped:  # An inner loop has ended, or a second loader that the program may restart.
            self._begin(zipped)
        elif self._watcher is not None and feed.has_trained:
            self._take_turn(self._watcher.replay_by_yielding(self._watcher.finish()))
        else:
            self._drop_idle_batches()
        if not self.is_watching:
            self._step_feeds.discard(feed)
            self._leave_if_over()

    def _take_turn(self, turns: Iterator[Arguments]) -> None:
        """Let the watcher end the micro-batch. It may then begin or go on with a replay, or raise."""
        self._state = None
        try:
            arguments = next(turns, None)
        except BaseException:
            self.leave()
            raise
        if arguments is not None:
            *batches, numbers = arguments.args
            self._state = _Replaying(turns, dict(zip(numbers, batches, strict=True)))

    def _serve(self, feed: _Feed, advance: Advance) -> tuple[Any, Indices]:
        while isinstance(state := self._state, _Replaying) and feed in self._step_feeds:
            if feed.number in state.unserved:
                return state.unserved.pop(feed.number), None
            self._take_turn(state.turns)
        if self._state is not None:  # This loader has no part in the step.
            return self._advance(advance)
        # The replay is over and raised nothing here: the suspicion was false, or the body caught the error.
        return self._fetch(feed, advance, {})


def _asking_wrapper() -> str | None:
    """Return the name of the generator or iterator that is asking for a batch, or None for a plain loop."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _TRANSPARENT:
        frame = frame.f_back
    if frame is None:
        return None
    is_wrapper = frame.f_code.co_flags & inspect.CO_GENERATOR or frame.f_code.co_name == "__next__"
    return frame.f_code.co_qualname if is_wrapper else None
