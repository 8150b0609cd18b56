"""What the callbacks for Trainer and Lightning share: watching steps that a framework runs."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar, Unpack

from torch import nn
from torch.optim import Optimizer

from whynan.results.finding import Finding
from whynan.results.history import History
from whynan.watching.batches import Arguments
from whynan.watching.failure import Failure
from whynan.watching.parts import Parts
from whynan.watching.policy import Options, Policy
from whynan.watching.progress import Progress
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


class Fit:
    """The watcher of one call of `train` or `fit`."""

    def __init__(
        self, model: nn.Module, optimizers: Iterable[Optimizer], policy: Policy, step: int, log: bool
    ) -> None:
        self._writer = policy.writer
        self._unlogged: dict[str, tuple[int, float]] = {}
        parts = Parts(model, [optimizers])
        self.progress = Progress(parts, replace(policy, writer=self._receive) if log else policy, step)
        self.watcher = Watcher(parts, policy, self.progress)
        self.hindrance: str | None = None
        """Why this framework's steps cannot be replayed, if they cannot."""

    def begin(
        self,
        inputs: dict[str, Any],
        again: Callable[..., object],
        *,
        indices: list[Any] | None,
        step: int,
        passes_per_step: int | None,
    ) -> None:
        """Begin a pass, which `again(**inputs)` can replay."""
        self.progress.recorder.step = step  # the framework's count, which goes on over skipped steps
        if passes_per_step is not None:
            self.progress.passes_per_step = passes_per_step, passes_per_step
        self.watcher.begin(Arguments((again,), inputs, ()), indices)

    def attempt(self, work: Callable[[], _T]) -> _T | None:
        """Do part of a pass. None if bad values made it raise, and the step is skipped."""
        try:
            return work()
        except BaseException as error:
            if self.hindrance:
                self.watcher.abandon(error, may_raise=False)
            elif self.watcher.resolve_exception(error, _run_again):
                return None
            raise

    def end(self) -> None:
        self._resolve(self.watcher.monitor.end())

    def finish(self) -> None:
        """Check what no later step will, before the framework saves it."""
        self._resolve(self.watcher.monitor.finish())

    def _resolve(self, failure: Failure | None) -> None:
        if failure is None:
            return
        if self.hindrance is None:
            self.watcher.resolve(failure, _run_again)
            return
        findings = self.watcher.conclude(failure, None, self.hindrance)
        if not self.watcher.may_skip(failure):
            self.watcher.stop(failure, findings)
        self.watcher.skip(failure, findings)

    def _receive(self, scalars: dict[str, float], step: int) -> None:
        self._unlogged.update((tag, (step, value)) for tag, value in scalars.items())
        if add_scalar := getattr(self._writer, "add_scalar", None):
            for tag, value in scalars.items():
                add_scalar(tag, value, step)
        elif callable(self._writer):
            self._writer(scalars, step)

    def take_scalars(self, now: int) -> list[tuple[int, dict[str, float]]]:
        """The newest value of each tag that has not been logged, by the step at which it was measured."""
        by_step: dict[int, dict[str, float]] = defaultdict(dict)
        by_step[now]["whynan/skipped"] = self.progress.skipped
        for tag, (step, value) in self._unlogged.items():
            by_step[step][tag] = value
        self._unlogged = {}
        return sorted(by_step.items())


def _run_again(batch: Arguments) -> None:
    batch.args[0](**batch.kwargs)


class Callback:
    """The options and the results of a callback. The results are those of the latest training."""

    def __init__(self, *, log: bool = True, **options: Unpack[Options]) -> None:
        """`log` sends the history to the framework's loggers. The other options are those of `guard`."""
        self._policy = Policy.of(**options)
        self._log = log
        self._progress: Progress | None = None
        self._fit: Fit | None = None
        self._exits: contextlib.ExitStack | None = None

    @property
    def findings(self) -> list[Finding]:
        """One for each distinct origin."""
        return list(self._progress.findings) if self._progress else []

    @property
    def skipped(self) -> int:
        """How many steps were dropped."""
        return self._progress.skipped if self._progress else 0

    @property
    def history(self) -> History:
        """The loss, the learning rate and each layer's magnitudes over the steps."""
        return self._progress.recorder.history() if self._progress else History()

    def _start(self, model: nn.Module, optimizers: Iterable[Optimizer], step: int) -> Fit:
        self._fit = Fit(model, optimizers, self._policy, step, self._log)
        self._progress = self._fit.progress
        return self._fit

    def _until_detached(self, context: contextlib.AbstractContextManager[None]) -> None:
        self._exits = self._exits or contextlib.ExitStack()
        self._exits.enter_context(context)

    def _detach(self) -> None:
        if self._fit is not None:
            self._fit.watcher.monitor.pause()
        if self._exits is not None:
            self._exits.close()
        self._fit = self._exits = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as in a spawned process, has the options and has yet to see a step."""
        return {**vars(self), "_progress": None, "_fit": None, "_exits": None}
