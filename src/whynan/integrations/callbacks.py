"""What the callbacks for Trainer and Lightning share: watching steps that a framework runs."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar, Unpack

from torch import nn
from torch.optim import Optimizer

from whynan.recording.writers import send
from whynan.session.options import Options, WatchKeywords
from whynan.session.session import Session
from whynan.torch_internals.samplers import Indices
from whynan.watching.batch_copies import Arguments
from whynan.watching.run import WatchedRun, WatchResults
from whynan.watching.training import GivenTraining
from whynan.watching.watcher import Watcher

_T = TypeVar("_T")
_ABSENT = object()


@contextlib.contextmanager
def shadowed(owner: object, name: str, value: object) -> Iterator[None]:
    """Give one object an attribute of its own for a while, over whatever its class has."""
    attributes = vars(owner)
    before = attributes.get(name, _ABSENT)
    attributes[name] = value
    try:
        yield
    finally:
        if before is _ABSENT:
            attributes.pop(name, None)
        else:
            attributes[name] = before


class FrameworkWatcher(Watcher):
    """The watcher of one call of `train` or `fit`. It replays by calling a part of the framework again."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Iterable[Optimizer],
        options: Options,
        step: int,
        log: bool,
        session: Session | None,
    ) -> None:
        """Without `session`, it begins one."""
        training, unlogged = GivenTraining(model, [optimizers]), dict[str, tuple[int, float]]()

        def keep_and_send(scalars: dict[str, float], step: int) -> None:
            unlogged.update((tag, (step, value)) for tag, value in scalars.items())
            send(options.writer, scalars, step)

        recording = replace(options, writer=keep_and_send) if log else options
        session = session or Session(recording, models=[model])
        session.steps.finished = step
        super().__init__(training, options, WatchedRun(session))
        self._unlogged = unlogged

    def begin_batch(
        self,
        inputs: dict[str, Any],
        again: Callable[..., object],
        *,
        indices: Indices,
        step: int,
        batches_per_step: int | None,
    ) -> None:
        """Begin a micro-batch, which `again(**inputs)` can replay."""
        self.session.steps.finished = step  # The framework's count goes on over skipped steps.
        if batches_per_step is not None:
            self.run.micro_batches_per_step = batches_per_step, batches_per_step
        self.begin(Arguments((again,), inputs, ()), indices)

    def attempt(self, work: Callable[[], _T]) -> _T | None:
        """Do part of a micro-batch. Return None if bad values made it raise, and the step is skipped."""
        try:
            return work()
        except BaseException as error:
            if self.replay_exception(error, _run_again):
                return None
            raise

    def end_batch(self) -> None:
        self.replay_by_calling(self.end(), _run_again)

    def end_epoch(self) -> None:
        """Check what no later step will, before the framework saves it."""
        self.replay_by_calling(self.finish(), _run_again)

    def take_scalars(self, now: int) -> list[tuple[int, dict[str, float]]]:
        """Return each tag's newest value that has not been logged, by the step of its measurement."""
        by_step: dict[int, dict[str, float]] = defaultdict(dict)
        by_step[now]["whynan/skipped"] = self.session.skipped
        for tag, (step, value) in self._unlogged.items():
            by_step[step][tag] = value
        self._unlogged.clear()
        return sorted(by_step.items())


def _run_again(batch: Arguments) -> None:
    batch.args[0](**batch.kwargs)


class Callback(WatchResults):
    """The options and the results of a callback. The results are those of the latest training."""

    def __init__(self, *, log: bool = True, **options: Unpack[WatchKeywords]) -> None:
        """`log` sends the history to the framework's loggers. The other options are those of `guard`."""
        self._options = Options.for_watching(**options)
        self._log = log
        self._session: Session | None = None
        self._shared: Session | None = None
        """The session of `whynan run --watch`, if that has added this callback."""
        self._watcher: FrameworkWatcher | None = None
        self._exits: contextlib.ExitStack | None = None

    def _start(self, model: nn.Module, optimizers: Iterable[Optimizer], step: int) -> FrameworkWatcher:
        self._watcher = FrameworkWatcher(model, optimizers, self._options, step, self._log, self._shared)
        self._session = self._watcher.session
        return self._watcher

    def _until_detached(self, context: contextlib.AbstractContextManager[None]) -> None:
        self._exits = self._exits or contextlib.ExitStack()
        self._exits.enter_context(context)

    def _detach(self) -> None:
        if self._watcher is not None:
            self._watcher.pause()
        if self._exits is not None:
            self._exits.close()
        self._watcher = self._exits = None

    def __getstate__(self) -> dict[str, Any]:
        """Pickle only the options. A copy, as in a spawned process, has yet to see a step."""
        return {**vars(self), "_session": None, "_shared": None, "_watcher": None, "_exits": None}
