"""`whynan.watch`: watching a training loop, whose own body is the replay."""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterable, Iterator
from types import TracebackType
from typing import Any, Generic, Self, TypeVar, Unpack
from weakref import WeakSet

from whynan.errors import NonFiniteError, hide_own_frames
from whynan.torch_internals.compiling import inside_compiled_call, never_compiled
from whynan.torch_internals.samplers import with_indices
from whynan.watching import epilogue
from whynan.watching.failure import Failure
from whynan.watching.parts import Models, Optimizers, Parts
from whynan.watching.policy import Options, Policy
from whynan.watching.watcher import Results, Watcher

_T = TypeVar("_T")


class Loop:
    """Runs batches through a loop body that it cannot call, but only yield to."""

    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self.in_pass = False

    def run(self, batch: _T, indices: list[Any] | None) -> Iterator[_T]:
        """Yield the batch, and then the step's batches again if it has to be replayed.

        If the body is left early, `in_pass` stays true until `leave` is called.
        """
        self.watcher.begin(batch, indices)
        self.in_pass = True
        yield batch
        if self.in_pass:
            self.in_pass = False
            yield from self._respond(self.watcher.monitor.end())

    def finish(self) -> Iterator[Any]:
        return self._respond(self.watcher.monitor.finish())

    def leave(self, error: BaseException | None, *, may_raise: bool) -> None:
        """Say what was seen of a pass that ended in `break` or an exception."""
        if self.in_pass:
            self.in_pass = False
            self.watcher.abandon(error, may_raise=may_raise)

    def _respond(self, failure: Failure | None) -> Iterator[Any]:
        watcher = self.watcher
        if failure is None:
            return
        if watcher.may_skip(failure):  # a replay's extra batches would shift `enumerate` and schedulers
            watcher.skip(failure)
        elif failure.past_repair or failure.obstacle:
            watcher.stop(failure, watcher.conclude(failure, None, failure.obstacle))
        else:
            yield from self._replay(failure)

    def _replay(self, failure: Failure) -> Iterator[Any]:
        watcher, stopped = self.watcher, False

        def stop_early() -> None:
            # On its way out a compiled call would put back the dispatcher's state as of the tracer.
            if not inside_compiled_call():
                stop()

        def stop() -> None:
            nonlocal stopped
            stopped = True
            replay.__exit__(None, None, None)
            watcher.stop(failure, watcher.conclude(failure, replay))

        replay = watcher.replay(failure, stop_early)
        try:
            with replay:
                for batch in replay.batches():
                    yield batch
                    if stopped:  # the body caught the error, and means to go on
                        return
        except GeneratorExit:
            if not stopped:
                watcher.report(watcher.account_for(failure, replay, "The loop was left during the replay"))
            raise
        stop()


class Watch(Results, Generic[_T]):
    """The iterable that `watch` returns. It can be iterated once for each epoch."""

    def __init__(self, batches: Iterable[_T], watcher: Watcher) -> None:
        self._batches = batches
        self._progress = watcher.progress
        self._loop = Loop(watcher)
        self._entered = False
        self._iterators: WeakSet[Generator[_T, None, None]] = WeakSet()

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[_T]:
        self._loop.leave(None, may_raise=self._entered)
        iterator = self._iterate()
        self._iterators.add(iterator)
        return iterator

    @never_compiled
    def _iterate(self) -> Generator[_T, None, None]:
        if self._progress.is_replaying:  # an inner loop of a step that is being replayed
            yield from self._batches
            return
        try:
            for batch, indices in with_indices(lambda: iter(self._batches)):
                yield from self._loop.run(batch, indices)
            yield from self._loop.finish()
        except NonFiniteError as error:
            hide_own_frames(error)
            raise
        except GeneratorExit:
            if self._entered:  # `__exit__` will learn whether it was a break or an exception
                self._loop.watcher.monitor.pause()
            elif self._loop.in_pass:
                known, clue = len(self._progress.findings), self._loop.watcher.monitor.bad_inputs()
                self._loop.leave(None, may_raise=False)
                if len(self._progress.findings) == known and not self._progress.is_traced:
                    epilogue.prepare(sys._getframe(), self._progress.recorder.step, clue)
            raise

    def __enter__(self) -> Self:
        self._entered = True
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        for iterator in list(self._iterators):
            iterator.close()
        self._entered = False
        stopped = self._progress.peers.stopped_elsewhere(error)
        self._loop.leave(stopped or error, may_raise=error is None)
        if stopped:
            raise stopped from None


def watch(
    batches: Iterable[_T],
    model: Models,
    optimizer: Optimizers,
    *others: Optimizers,
    **options: Unpack[Options],
) -> Watch[_T]:
    """Wrap a training loop's batches so that a NaN or Inf in a step is vetoed, replayed and explained.

    To replay a step it yields the step's batches again, so the loop body runs again, as far as the
    first bad value. A body that ends in `break` or an exception cannot be replayed; used as a context
    manager, `watch` then says what it saw. The options are those of `guard`.
    """
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise TypeError(
            f"the batches come first, as in watch(loader, model, optimizer); got {type(batches).__name__}"
        )
    return Watch(batches, Watcher(Parts(model, (optimizer, *others)), Policy.of(**options)))
