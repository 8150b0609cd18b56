"""The check of every step, whoever runs the loop: begin, check, veto, and undo what a bad step did."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Concatenate, ParamSpec, TypeVar

from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import LBFGS, Optimizer

from whynan.reports.text import say
from whynan.results.finding import Symptom
from whynan.torch_internals.compiling import never_compiled
from whynan.torch_internals.dispatch import untraced
from whynan.tracing.alarms import Alarm
from whynan.tracing.hooks.active import active_mode
from whynan.tracing.tracer import Tracer
from whynan.watching import accounts, batches, checks, sightings
from whynan.watching.failure import Failure, Pass
from whynan.watching.hooks import Hooks
from whynan.watching.parts import Parts
from whynan.watching.progress import Progress
from whynan.watching.snapshot import Buffers, RandomState, Rollback

MAX_UNCHECKED_PASSES = 64
"""Bounds the batches kept while gradients accumulate."""
MANY_VETOES = 100
SURVEY_EVERY = 100
"""Passes between looks for modules that were added to the model."""

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _contained(
    method: Callable[Concatenate[Monitor, _P], _T],
) -> Callable[Concatenate[Monitor, _P], _T | None]:
    """Hide a method's ops from any tracer, and keep a fault in it away from the user's run."""

    @functools.wraps(method)
    def contained(self: Monitor, /, *args: _P.args, **kwargs: _P.kwargs) -> _T | None:
        if self.broken:
            return None
        try:
            with untraced():
                return method(self, *args, **kwargs)
        except Exception as error:
            self.broken = True
            say(f"stopped watching at step {self.recorder.step}, after a fault of its own: {error!r}")
            return None

    return contained


@contextlib.contextmanager
def _not_stopping(tracer: Tracer) -> Iterator[None]:
    on_alarm = tracer.on_alarm

    def soften(alarm: Alarm) -> None:
        on_alarm(
            dataclasses.replace(alarm, stops=False) if alarm.kind in ("loss", "gradient", "buffer") else alarm
        )

    tracer.on_alarm = soften
    try:
        yield
    finally:
        tracer.on_alarm = on_alarm


class Monitor:
    """Its owner calls `begin` and `end` around each pass: one run of a loop body or a guarded function.

    The check happens in between, when an optimizer is about to update. A loop that goes for
    longer than usual without an update, as one that skips bad steps itself does, is checked in `end`.
    """

    def __init__(self, parts: Parts, progress: Progress) -> None:
        self.parts = parts
        self.progress = progress
        self.recorder = progress.recorder
        self.peers = progress.peers
        self.broken = False
        self.failure: Failure | None = None
        self.has_trained = False
        """Whether the latest pass has come to a backward pass or an update."""
        self._hooks = Hooks(self)
        self._pass = contextlib.ExitStack()
        self._vetoes = 0
        self._updates: Counter[int] = Counter()
        self._buffers = Buffers()
        self._passes: list[Pass] = []
        self._first_step = 0
        self._passes_begun = 0
        self._passes_since_update = 0
        self._unchecked = False
        self._losses: list[Tensor] = []
        self._scaler: GradScaler | None = None
        self._reached_update = False
        self._has_reading = False
        self._rollback: Rollback | None = None

    def begin(self, batch: Any, indices: list[Any] | None, *, lenient: bool) -> None:
        """Call this once the batch is fetched, since fetching may draw random numbers.

        If `lenient`, a surrounding trace reports a bad step without stopping, so that it can be skipped.
        """
        self._remember(batch, indices)
        self._reached_update = self.has_trained = False
        self._vetoes = 0
        self._updates.clear()
        self.resume(lenient=lenient)

    def resume(self, *, lenient: bool) -> None:
        """Go on with a pass that was paused."""
        self._hooks.install(self.parts.optimizers)
        self._pass.callback(self._hooks.remove)
        self._pass.callback(setattr, self.progress, "active", None)
        mode = active_mode()
        self.progress.is_traced = mode is not None
        if mode is not None and lenient:
            self._pass.enter_context(_not_stopping(mode.tracer))

    @never_compiled
    def end(self) -> Failure | None:
        """The step's failure, if it has one. Its update was vetoed, and `undo` takes back the rest."""
        self.pause()
        self._passes_since_update += self._unchecked or self._reached_update
        overdue = self._passes_since_update >= max(self.progress.passes_per_step)
        if self._reached_update:
            self.progress.passes_per_step = (self.progress.passes_per_step[1], self._passes_since_update)
            self._passes_since_update = 0
        elif self._unchecked and (overdue or len(self._passes) >= MAX_UNCHECKED_PASSES):
            self._check_without_update()
            if self._unchecked and len(self._passes) < MAX_UNCHECKED_PASSES:  # it awaits the other ranks
                return None
        elif len(self._passes) < MAX_UNCHECKED_PASSES:
            return None
        return self._take_failure()

    def finish(self) -> Failure | None:
        """Check what no later step will: gradients still accumulating, and the last update's weights."""
        if self._unchecked:
            self._check_without_update()
        if self.failure is None:
            spoiled = self._spoiled()
            self._judge(sightings.of_weights(self.parts, spoiled) if spoiled else None, None)
        return self._take_failure()

    def interrupt(self, error: Exception | None = None) -> Failure | None:
        """End a pass that was left by `break` or by an exception. Other processes are not consulted."""
        self.pause()
        if self.failure is None:
            symptom = self._quick_sighting(None) if self._unchecked else None
            if symptom is None and error is not None:
                symptom = sightings.of_exception(error)
            if symptom is None and (spoiled := self._spoiled()):
                symptom = sightings.of_weights(self.parts, spoiled)
            if symptom is not None:
                self.failure = self._failure(symptom, None)
                self.failure.is_solitary = not self.peers.alone
        if self.failure is not None:
            self.failure.error = error
        return self._take_failure()

    def pause(self) -> None:
        """Take the hooks out, and leave the pass to be ended later."""
        self._pass.close()

    def retract(self, count: int) -> None:
        """Forget the last `count` passes, which trained nothing and so are no part of a step."""
        self.pause()
        self._passes = self._passes[: max(len(self._passes) - count, 0)]

    @_contained
    def bad_inputs(self) -> str:
        """What is wrong with the batches of a step that has not come to its update, if anything is."""
        return "" if self._reached_update else " ".join(accounts.bad_inputs(self._passes))

    def buffers_before_step(self) -> dict[str, Tensor]:
        return self._buffers.as_saved(self.parts.buffers())

    def undo(self) -> None:
        """Put the buffers back as they were before the failed step, and drop its gradients."""
        with untraced():
            self._buffers.restore()
        self.parts.clear_gradients()

    # What the hooks report.

    @_contained
    def before_backward(self, losses: list[Tensor], scaler: GradScaler | None) -> None:
        self._unchecked, self._scaler, self.has_trained = True, scaler, True
        self._losses += self.recorder.before_backward(losses)

    def after_backward(self) -> None:
        pass

    def before_update(self, optimizer: Optimizer) -> None:
        # L-BFGS moves the weights between its closure calls, before a later one can fail.
        self._rollback = self._copy_of(optimizer) if isinstance(optimizer, LBFGS) else None

    @_contained
    def _copy_of(self, optimizer: Optimizer) -> Rollback:
        return Rollback(optimizer)

    def allows(self, optimizer: Optimizer, scaler: GradScaler | None) -> bool:
        self._reached_update, self._scaler, self.has_trained = True, scaler, True
        if self.failure is None:
            self._judge(self._check(optimizer), optimizer)
        self._vetoes += self.failure is not None
        if self.failure is not None and self._vetoes == MANY_VETOES:
            say(
                f"has vetoed {MANY_VETOES} updates since {self.failure.symptom.text}; "
                "it will say why when the loop asks for its next batch"
            )
        return self.failure is None

    @_contained
    def after_update(self, optimizer: Optimizer) -> None:
        if self.failure is not None and self._rollback is not None:
            self._rollback.restore()
        self._updates[id(optimizer)] += 1
        if self.failure is None and self._has_reading:
            self.recorder.keep()
        self._rollback, self._has_reading = None, False

    # The check.

    @_contained
    def _remember(self, batch: Any, indices: list[Any] | None) -> None:
        # The first step may make modules and buffers lazily.
        if self._passes_begun == 1 or self._passes_begun % SURVEY_EVERY == SURVEY_EVERY - 1:
            self.parts.survey()
        self._passes_begun += 1
        if self.progress.bad_from_the_start is None:
            self.progress.bad_from_the_start = frozenset(checks.spoiled_among(self.parts.trained_state()))
        if not self._passes:
            self.peers.begin_step(self.parts)
            self._first_step = self.recorder.step
            self._buffers.save(self.parts.modules)
        self._passes.append(Pass(batches.keep(batch), RandomState(self.parts.accelerators), indices))

    @_contained
    def _check(self, optimizer: Optimizer) -> Symptom | None:
        """The step's one check, which the recorder's one transfer from the device serves."""
        if self._has_reading:  # a closure that is called again
            return self._quick_sighting(optimizer)
        statistics = checks.alarm(self.parts.statistics())
        reading = self.recorder.read(optimizer, () if statistics is None else (statistics,))
        if reading.gradients_finite or self._scaler is None:
            self._has_reading = True
        else:
            self.recorder.forget()
        if reading.gradients_finite and all(map(math.isfinite, (reading.loss or 0.0, *reading.also))):
            return None
        return self._sighting(optimizer)

    def _check_without_update(self) -> None:
        symptom = self._quick_sighting(None)
        if self.peers.can_agree_now(symptom):
            self._judge(symptom, None)
        elif symptom is None:
            self._losses = []

    @_contained
    def _quick_sighting(self, optimizer: Optimizer | None) -> Symptom | None:
        gradients = [
            parameter.grad for parameter in self.parts.parameters(optimizer) if parameter.grad is not None
        ]
        return (
            None
            if checks.all_finite(self._losses + gradients + self.parts.statistics())
            else self._sighting(optimizer)
        )

    @_contained
    def _sighting(self, optimizer: Optimizer | None) -> Symptom | None:
        parameters = self.parts.parameters(optimizer)
        return sightings.of_step(self.parts, self._losses, parameters, self._scaler)

    def _judge(self, symptom: Symptom | None, optimizer: Optimizer | None) -> None:
        self._losses, self._unchecked = [], False
        if symptom := self.peers.agree(symptom, optimizer):
            self.failure = failure = self._failure(symptom, optimizer)
            failure.past_repair = self.peers.any(failure.past_repair)
            failure.obstacle = self.peers.obstacle
            failure.is_solitary = failure.obstacle is not None
            if self.peers.any(self.broken):  # that rank has kept no batch
                failure.obstacle = "whynan had stopped watching on one of the ranks"

    def _failure(self, symptom: Symptom, optimizer: Optimizer | None) -> Failure:
        spoiled = self._spoiled() or []
        return Failure(
            symptom=symptom,
            step=self._first_step if self._passes else self.recorder.step,
            passes=self._passes,
            optimizer=optimizer,
            scaler=self._scaler,
            spoiled=spoiled,
            past_repair=bool(spoiled),
            updated=bool(self._passes) and self.recorder.step > self._first_step,
            own_updates=self._updates[id(optimizer)],
        )

    @_contained
    def _spoiled(self) -> list[str]:
        if self.progress.bad_from_the_start is None:
            return []
        spoiled = checks.spoiled_among(self.parts.weights())
        return [name for name in spoiled if name not in self.progress.bad_from_the_start]

    def _take_failure(self) -> Failure | None:
        failure, self.failure = self.failure, None
        if failure is None and self._passes and self.recorder.step > self._first_step:
            self.progress.skipped_in_a_row = 0  # only now: one optimizer may update while another fails
        self._passes, self._has_reading = [], False
        if failure is not None:
            self._losses, self._unchecked = [], False
            self.recorder.forget()
        return failure
