"""Watching the loops of a program that only ever asks a DataLoader for its next batch."""

from __future__ import annotations

import inspect
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, cast

import torch

from whynan.integrations.attaching.discovery import Discovery
from whynan.reports.text import say
from whynan.results.finding import Finding
from whynan.torch_internals.samplers import Advance, Indices
from whynan.watching.batches import Arguments
from whynan.watching.failure import Failure
from whynan.watching.loop import Loop
from whynan.watching.policy import Policy
from whynan.watching.progress import Progress
from whynan.watching.replay import Replay
from whynan.watching.watcher import Watcher

MAX_IDLE_PASSES = 8
"""So many batches in a row with no backward pass are no part of a step, and are let go."""
MAX_UPDATES_VETOED = 8
"""While a failed step waits for its own loader to be asked again."""

_TRANSPARENT = ("whynan", "tqdm", "rich", "fastprogress")
"""Packages whose iterators hand on each batch as they get it."""


@dataclass(eq=False)
class _Source:
    """One iterator of a DataLoader."""

    number: int
    go_between: str | None
    """The program's own generator or iterator through which its batches reach the loop."""
    has_trained: bool = False
    is_alive: bool = True


_Batches = dict[_Source, tuple[Any, Indices]]


class _Watcher(Watcher):
    go_between: str | None = None

    def account_for(self, failure: Failure, replay: Replay | None, hindrance: str | None) -> list[Finding]:
        if self.go_between and not hindrance:  # a finite replay proves nothing if it had another batch
            hindrance = (
                f"Its batch came through {self.go_between}, which may hold batches back or change them. "
                "The replay stayed finite"
            )
        return super().account_for(failure, replay, hindrance)


@dataclass
class _Pass:
    """From one request for a batch to the next. Loaders that are zipped together share a pass."""

    batches: _Batches
    turns: Generator[Arguments, None, None]
    deferred_at: int | None = None


@dataclass
class _Replay:
    turns: Generator[Arguments, None, None]
    unserved: dict[int, Any] = field(default_factory=dict)


class Loops:
    """Every batch that the main thread fetches begins a pass; one with no backward pass in it is dropped.

    When a pass fails, its loaders answer their next requests with the same batches, as `watch` does.
    """

    def __init__(self, policy: Policy, discovery: Discovery, may_watch: Callable[[], bool]) -> None:
        self.progress = Progress(None, policy)
        self.has_begun = False
        self.bad_inputs: str | None = None
        """What was wrong with the batch, if the last loop was left in the middle of a step."""
        self._policy, self._discovery, self._may_watch = policy, discovery, may_watch
        self._home = os.getpid(), threading.get_ident()
        self._numbers = itertools.count()
        self._sources: weakref.WeakKeyDictionary[Any, _Source] = weakref.WeakKeyDictionary()
        self._is_fetching = False
        self._optimizers: list[int] = []
        self._loop: Loop | None = None
        self._pass: _Pass | None = None
        self._replay: _Replay | None = None
        self._step_sources: set[_Source] = set()
        self._idle = 0

    @property
    def is_watching(self) -> bool:
        return self._pass is not None or self._replay is not None

    def fetch(self, iterator: Any, advance: Advance) -> Any:
        """The batch with which `iterator` should answer."""
        if not (self._is_at_home() and self._may_watch()):
            return advance()[0]
        source = self._source(iterator)
        if self._replay is not None:
            return self._serve(source, advance)
        if not torch.is_grad_enabled() and not source.has_trained:
            return self._advance(advance)[0]
        if self._must_wait(source):
            return self._advance(advance)[0]
        companions = self._make_way(source)
        if self._replay is None:
            try:
                fetched = self._advance(advance)
            except StopIteration:
                self._run_out(source, companions)
                if self._replay is None:
                    raise
            else:
                self._begin_pass({**companions, source: fetched})
                return fetched[0]
        return self._serve(source, advance)

    def leave(self, error: BaseException | None = None) -> None:
        """Say what was seen of a loop that will not be asked for another batch, and let go of its model."""
        loop, replay, current = self._loop, self._replay, self._pass
        self._loop = self._replay = self._pass = None
        if replay is not None:
            replay.turns.close()
        if loop is not None:
            self.bad_inputs = loop.watcher.monitor.bad_inputs() if current else None
            if current and (loop.watcher.monitor.has_trained or any(s.has_trained for s in current.batches)):
                loop.leave(error, may_raise=False)
            loop.watcher.monitor.pause()
        self._step_sources, self._idle = set(), 0

    def _is_at_home(self) -> bool:
        return not self._is_fetching and (os.getpid(), threading.get_ident()) == self._home

    def _advance(self, advance: Advance) -> tuple[Any, Indices]:
        self._is_fetching = True  # a dataset or a wrapper may use a DataLoader of its own
        try:
            return advance()
        finally:
            self._is_fetching = False

    def _source(self, iterator: Any) -> _Source:
        if iterator not in self._sources:
            self._sources[iterator] = source = _Source(next(self._numbers), _go_between())
            weakref.finalize(iterator, self._on_freed, source).atexit = False
        return self._sources[iterator]

    def _on_freed(self, source: _Source) -> None:
        """A loop that ends in `break` or an exception drops its iterator."""
        source.is_alive = False
        if self._is_at_home() and source in self._step_sources:
            self._leave_if_over()

    def _leave_if_over(self) -> None:
        if not any(source.is_alive for source in self._step_sources):
            self.leave()

    def _begin_pass(self, batches: _Batches) -> None:
        try:
            self._try_to_begin_pass(batches)
        except Exception as error:
            self._may_watch = lambda: False
            self.leave()
            say(f"stopped watching, after a fault of its own: {error!r}")

    def _try_to_begin_pass(self, batches: _Batches) -> None:
        optimizers = [id(optimizer) for optimizer in self._discovery.optimizers()]
        if optimizers != self._optimizers:
            self.leave()
            self._optimizers = [id(optimizer) for optimizer in self._discovery.optimizers()]
            self.progress.bad_from_the_start = None
        if not self._optimizers:
            return
        if self._loop is None:
            self._loop = Loop(_Watcher(self._discovery.parts(), self._policy, self.progress))
        watcher = cast(_Watcher, self._loop.watcher)
        watcher.go_between = next(filter(None, (source.go_between for source in batches)), None)
        names = [f"batch{count}" for count in range(1, len(batches) + 1)] if len(batches) > 1 else ["batch"]
        numbers = tuple(source.number for source in batches)
        values, indices = zip(*batches.values(), strict=True)
        arguments = Arguments((*values, numbers), {}, tuple(names))
        turns: Any = self._loop.run(arguments, indices[0] if len(batches) == 1 else None)
        next(turns)
        self._pass, self.has_begun = _Pass(batches, turns), True
        self._step_sources = {source for source in self._step_sources if source.is_alive} | batches.keys()

    def _end_pass(self) -> None:
        assert self._loop is not None and self._pass is not None
        monitor, current, self._pass = self._loop.watcher.monitor, self._pass, None
        self._idle = 0 if monitor.has_trained else self._idle + 1
        for source in current.batches:
            source.has_trained |= monitor.has_trained
        self._take_turn(current.turns)
        if self._idle >= MAX_IDLE_PASSES:
            self._drop_idle_passes()

    def _drop_idle_passes(self) -> None:
        if self._loop is not None:
            self._loop.watcher.monitor.retract(self._idle)
        self._idle = 0

    def _must_wait(self, source: _Source) -> bool:
        """Whether the pass has failed, and its own loop, which alone can replay it, may yet come round."""
        if self._loop is None or self._pass is None or source in self._pass.batches:
            return False
        if self._loop.watcher.monitor.failure is None or self._policy.on_failure == "skip":
            return False
        if self._pass.deferred_at is None:
            self._pass.deferred_at = self._discovery.updates
        if self._discovery.updates - self._pass.deferred_at < MAX_UPDATES_VETOED:
            return True
        self.leave()
        return False

    def _make_way(self, source: _Source) -> _Batches:
        """End the pass for `source`'s next batch, and return other loaders' batches that await training."""
        if self._loop is None or self._pass is None:
            return {}
        if self._loop.watcher.monitor.has_trained or self._pass.batches.keys() == {source}:
            self._end_pass()
            return {}
        current, self._pass = self._pass, None
        self._idle += 1
        self._drop_idle_passes()
        return {
            other: batch for other, batch in current.batches.items() if other.is_alive and other is not source
        }

    def _run_out(self, source: _Source, companions: _Batches) -> None:
        if companions:  # an inner loop has ended, or a second loader that the program may restart
            self._begin_pass(companions)
        elif self._loop is not None and source.has_trained:
            self._take_turn(cast(Any, self._loop.finish()))
        else:
            self._drop_idle_passes()
        if not self.is_watching:
            self._step_sources.discard(source)
            self._leave_if_over()

    def _take_turn(self, turns: Generator[Arguments, None, None]) -> None:
        """Go on to the next pass of a replay, if there is one. At a replay's end this raises."""
        self._replay = None
        try:
            arguments = next(turns, None)
        except BaseException:
            self.leave()
            raise
        if arguments is not None:
            *batches, numbers = arguments.args
            self._replay = _Replay(turns, dict(zip(numbers, batches, strict=True)))

    def _serve(self, source: _Source, advance: Advance) -> Any:
        while self._replay is not None and source in self._step_sources:
            if source.number in self._replay.unserved:
                return self._replay.unserved.pop(source.number)
            self._take_turn(self._replay.turns)
        if self._replay is None:  # the loop's body caught the error, and means to go on
            self.leave()
        return self._advance(advance)[0]


def _go_between() -> str | None:
    """The name of the generator or iterator that is asking for a batch, if it is no plain loop."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _TRANSPARENT:
        frame = frame.f_back
    if frame is not None and (
        frame.f_code.co_flags & inspect.CO_GENERATOR or frame.f_code.co_name == "__next__"
    ):
        return frame.f_code.co_qualname
    return None
