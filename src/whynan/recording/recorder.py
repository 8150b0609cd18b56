"""The recorder, as its owner drives it."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from whynan.frames import UserCode, place_at
from whynan.recording.activations import Activations, sample_activations
from whynan.recording.batched_read import BatchedRead, rescale_inf_norms
from whynan.recording.headroom import headroom
from whynan.recording.layers import LayerNames, parameters_of
from whynan.recording.log import Key, Row
from whynan.recording.passes import Passes
from whynan.recording.track import EVERY, Sample, Track
from whynan.reports.text import say
from whynan.results.finding import Place
from whynan.results.history import MAX_OPTIMIZERS, Alert, History, OptimizerRecord
from whynan.torch_internals.dispatch import untraced
from whynan.torch_internals.measuring import local_values

MAX_PENDING_LOSSES = 256


class Writer(Protocol):
    def add_scalar(self, tag: str, value: float, step: int, /) -> object: ...


Sink = Writer | Callable[[dict[str, float], int], object]
"""A TensorBoard writer, or a function of (scalars by tag, step)."""


@dataclass(frozen=True)
class Reading:
    """What one transfer from the device brought."""

    loss: float | None
    """The mean of the scalars given to backward since the last reading; NaN or Inf if any of them was."""
    gradients_finite: bool
    """Exact: a norm that overflowed on finite gradients has been confirmed."""
    also: tuple[float, ...]


class _Birth(NamedTuple):
    step: int = -1
    place: Place | None = None
    rate: float | None = None


class Recorder:
    """Keeps a run's history. It installs no hook and patches nothing; its owner calls, in each step:

        recorder.before_backward(losses)          # before every backward pass; no sync
        reading = recorder.read(optimizer)        # once the gradients are complete; the step's one sync
        recorder.keep()                           # if the update goes ahead; otherwise forget()

    The reading serves as the owner's own check, so that the gradients are scanned once. A replayed
    step should not be shown to the recorder. Its ops are hidden from the tracer. If it meets a
    fault of its own it says so and records no more, but its readings go on.
    """

    def __init__(
        self,
        models: Iterable[nn.Module] = (),
        *,
        step: int = 0,
        sink: Sink | None = None,
        on_alert: Callable[[Alert], None] | None = None,
        user_code: Iterable[str] = (),
    ) -> None:
        """Layers are named from `models`, or else from the modules found to own the parameters.

        `step` counts the steps finished already. Alerts are printed unless `on_alert` takes them.
        """
        if not (sink is None or callable(sink) or hasattr(sink, "add_scalar")):
            raise TypeError(f"expected a TensorBoard writer or a function, not {type(sink).__name__}")
        self.step = step
        self.sink = sink
        self._on_alert = on_alert or (lambda alert: say(alert.text))
        self._user_code = UserCode(user_code)
        self._names = LayerNames(models)
        self._tracks: list[Track] = []
        self._births: weakref.WeakKeyDictionary[Optimizer, _Birth] = weakref.WeakKeyDictionary()
        self._alerts: dict[str, Alert] = {}
        self._recording = True
        self._losses: list[Tensor] = []
        self._passes = Passes()
        self._last_loss: float | None = None
        self._loss_dtype = torch.float32
        self._activations: Activations | None = None
        self._backward: Place | None = None
        self._new_step = True
        self._unkept: list[tuple[Track, dict[Key, float], Sample]] = []
        self._understudy: Recorder | None = None

    def understudy(self) -> Recorder:
        """A second recorder, whose history is given in place of this one's until an optimizer steps."""
        self._understudy = Recorder(sink=self.sink, on_alert=self._on_alert)
        self._understudy._user_code = self._user_code
        return self._understudy

    def note_creation(self, optimizer: Optimizer) -> None:
        """Call this while an optimizer is being constructed, to record where and with what rate."""
        rates = [rate for group in optimizer.param_groups if isinstance(rate := group.get("lr"), int | float)]
        initial = float(max(rates)) if rates else None
        self._births[optimizer] = _Birth(self.step, self._here(), initial)

    def before_backward(self, losses: Sequence[Tensor], scale: Tensor | float | None = None) -> list[Tensor]:
        """Note the tensors about to be differentiated, and the GradScaler's scale that is in them.

        Returns copies of those that are scalars, without the scale.
        """
        with untraced():
            copies = [self._note_loss(scalar, scale) for scalar in _scalars(losses)]
            if copies:
                self._note_pass(copies[0])
            if self._recording and (not self._tracks or any(track.due for track in self._tracks)):
                try:
                    with torch.no_grad():
                        self._sample_graph(losses)
                except Exception as error:
                    self._give_up(error)
            elif self._new_step:
                self._activations = self._backward = None
        self._new_step = False
        return copies

    def before_grad(self, outputs: Sequence[Tensor]) -> None:
        """Note what is given to `autograd.grad`. It is no step's loss, but may be an inner loop's."""
        with untraced():
            for scalar in _scalars(outputs)[:1]:
                self._note_pass(scalar.clone())

    def _note_pass(self, loss: Tensor) -> None:
        self._passes.note(self.step, self._user_code.innermost(sys._getframe()), loss)

    def _note_loss(self, loss: Tensor, scale: Tensor | float | None) -> Tensor:
        self._loss_dtype = loss.dtype
        loss = loss.reshape(()) if loss.ndim else loss
        if isinstance(scale, Tensor):
            scale = scale.to(loss.device, non_blocking=not loss.is_cpu).reshape(())
        # Always a copy: scripts go on to add to their loss in place.
        self._losses.append(copy := loss.clone() if scale is None else loss / scale)
        if len(self._losses) > MAX_PENDING_LOSSES:
            shares = [each.to(loss.device) / len(self._losses) for each in self._losses]
            self._losses = [torch.stack(shares).sum()]
        return copy

    def _sample_graph(self, losses: Sequence[Tensor]) -> None:
        wanted: set[int] = set()
        for track in self._tracks:
            # An optimizer that has stopped stepping would be due for ever.
            active = track.log.rows and track.log.rows[-1].step >= self.step - EVERY
            if track.due and active and (optimizer := track.optimizer()):
                parameters = parameters_of(optimizer)
                track.look_for_leftovers(parameters)
                wanted.update(id(parameter) for parameter in parameters if parameter.requires_grad)
        if self._new_step:
            due = wanted or not self._tracks
            self._activations = sample_activations(losses, wanted) if due else None
            unplaced = any(track.record.backward is None for track in self._tracks)
            self._backward = self._here() if due and (unplaced or not self._tracks) else None

    def read(self, optimizer: Optimizer, also: Sequence[Tensor] = ()) -> Reading:
        """Measure this step. The one-element tensors `also` ride along in the same transfer."""
        parameters = parameters_of(optimizer)
        rates = [group["lr"] for group in optimizer.param_groups if group.get("lr") is not None]
        # A fused optimizer is handed gradients that still hold the GradScaler's scale.
        scales = [scale for scale in [getattr(optimizer, "grad_scale", None)] if isinstance(scale, Tensor)]
        with untraced(), torch.no_grad():
            read = BatchedRead()
            keys = [id(p) for p in parameters if p.grad is not None]
            gradients = [local_values(p.grad) for p in parameters if p.grad is not None]
            sizes = read.norms(gradients)
            losses, self._losses = read.scalars(self._losses), []
            extras, scale = read.scalars(also), read.scalars(scales)
            tensor_rates = read.scalars([rate for rate in rates if isinstance(rate, Tensor)])
            track, sample = None, Sample()
            try:
                if self._recording and (track := self._track(optimizer, parameters)):
                    sample = track.request(read, parameters, self._activations)
            except Exception as error:
                self._give_up(error)
            read.complete()
            rescale_inf_norms(sizes, gradients)
            if track:
                track.mend(sample, parameters)
        loss = sum(each / len(losses) for each in losses) if losses else None
        if loss is not None:
            self._last_loss = loss  # several optimizers may share one backward pass
        if track and self._recording:
            sample.lists["gradient"] = keys, [size / scale[0] for size in sizes] if any(scale) else sizes
            values: dict[Key, float] = {} if self._last_loss is None else {("loss", None): self._last_loss}
            if rates := tensor_rates + [float(rate) for rate in rates if not isinstance(rate, Tensor)]:
                values["lr", None] = max(rates)
            self._unkept = [entry for entry in self._unkept if entry[0] is not track]
            self._unkept.append((track, values, sample))
        return Reading(loss, all(map(math.isfinite, sizes)), tuple(extras))

    def _track(self, optimizer: Optimizer, parameters: list[Tensor]) -> Track | None:
        track = next((track for track in self._tracks if track.optimizer() is optimizer), None)
        track = track or self._predecessor(optimizer, parameters) or self._new_track(optimizer)
        if track and (not track.limits or any(id(parameter) not in track.layers for parameter in parameters)):
            track.name_layers(parameters, self._names.of(parameters))
        return track

    def _predecessor(self, optimizer: Optimizer, parameters: list[Tensor]) -> Track | None:
        """The track that it carries on, where a loop makes the same optimizer anew for each round."""
        birth = self._births.get(optimizer, _Birth())
        for track in self._tracks if birth.place else ():
            alike = (track.record.created, track.record.initial_lr) == (birth.place, birth.rate)
            retired = track.log.rows and track.log.rows[-1].step < birth.step
            if alike and retired and track.pass_to(optimizer, parameters):
                return track
        return None

    def _new_track(self, optimizer: Optimizer) -> Track | None:
        if len(self._tracks) == MAX_OPTIMIZERS:
            idle = min(self._tracks, key=_last_step)
            if idle.optimizer() is not None and _last_step(idle) >= self.step - MAX_PENDING_LOSSES:
                return None
            self._tracks.remove(idle)
        birth = self._births.get(optimizer, _Birth())
        record = OptimizerRecord(
            kind=type(optimizer).__name__,
            momentum=_setting(optimizer, "momentum"),
            weight_decay=_setting(optimizer, "weight_decay"),
            created=birth.place,
            initial_lr=birth.rate,
            stepped=self._here() if isinstance(optimizer, Optimizer) else None,
        )
        self._tracks.append(track := Track(optimizer, record))
        return track

    def keep(self) -> None:
        """Enter the last reading of each optimizer in the history, and count one step."""
        unkept, self._unkept = self._unkept, []
        try:
            for track, values, sample in unkept:
                self._enter(track, values, sample)
        except Exception as error:
            self._give_up(error)
        self.step += 1
        self._new_step = True

    def _enter(self, track: Track, values: dict[Key, float], sample: Sample) -> None:
        if track.record.backward is None and self._backward is not None:
            track.record = dataclasses.replace(track.record, backward=self._backward)
        sampled, previous = track.due, track.log.rows[-1:]
        row = track.enter(self.step, values, sample)
        if "divergence" not in self._alerts:
            track.limits["loss"] = torch.finfo(self._loss_dtype).max
            self._alert(track.forecaster.divergence(track.log, track.limits, bool(track.record.never_reset)))
        if "headroom" not in self._alerts:
            half: dict[Key, float] = {}
            for key, size in sample.of("activation"):
                if key in sample.half:
                    half["activation", track.layers[key]] = size
            if self._loss_dtype is torch.float16:
                half["loss", None] = abs(values.get(("loss", None), 0.0))
            self._alert(headroom(row, half))
        if self.sink is not None:
            for earlier in previous:  # its update has only now been measured
                self._send(track, earlier, lambda quantity: quantity == "update")
            self._send(track, row, lambda _: sampled)

    def _alert(self, alert: Alert | None) -> None:
        if alert is not None:
            self._alerts[alert.kind] = alert
            self._on_alert(alert)

    def _send(self, track: Track, row: Row, wanted: Callable[[str], bool]) -> None:
        index = self._tracks.index(track)
        prefix = f"whynan/optimizer{index}" if index else "whynan"
        scalars = {
            f"{prefix}/{quantity}" + ("" if layer is None else f"/{layer}"): value
            for (quantity, layer), value in row.values.items()
            if wanted(quantity)
        }
        try:
            if add_scalar := getattr(self.sink, "add_scalar", None):
                for tag, value in scalars.items():
                    add_scalar(tag, value, row.step)
            elif scalars and callable(self.sink):
                self.sink(scalars, row.step)
        except Exception as error:
            self.sink = None
            say(f"could not send the history to its writer, and will not try again: {error!r}")

    def forget(self) -> None:
        """Drop what was noted since the last step that was kept: this one is vetoed or skipped."""
        self._losses, self._unkept, self._new_step = [], [], True
        for track in self._tracks:
            track.forget()

    def _here(self) -> Place | None:
        frame = self._user_code.innermost(sys._getframe())
        return frame and place_at(frame.f_code, frame.f_lasti)

    def _give_up(self, error: Exception) -> None:
        self._recording, self._unkept = False, []
        say(f"the history ends at step {self.step}, after a fault in whynan's recorder: {error!r}")

    def history(self) -> History:
        if self._understudy is not None and self._understudy.step and not self._tracks:
            return self._understudy.history()
        tracks = [track for track in self._tracks if track.log.rows]
        for track in tracks:
            # The history must be had even where the weights are out of reach, as on a device that failed.
            with contextlib.suppress(RuntimeError), untraced(), torch.no_grad():
                if (optimizer := track.optimizer()) is not None:
                    track.measure_last_update(parameters_of(optimizer))
        known = [*self._births, *(track.optimizer() for track in self._tracks)]
        return History(
            steps=self.step,
            optimizers=tuple(track.record for track in tracks),
            series=tuple(series for index, track in enumerate(tracks) for series in track.series(index)),
            alerts=tuple(self._alerts.values()),
            inner_loops=self._passes.loops(in_lbfgs=any(isinstance(each, LBFGS) for each in known)),
        )


def _scalars(tensors: Sequence[Tensor]) -> list[Tensor]:
    local = [local_values(each) for each in tensors if each.numel() == 1 and each.is_floating_point()]
    return [each.detach() for each in local if each.numel()]


def _setting(optimizer: Optimizer, name: str) -> float | None:
    value = optimizer.defaults.get(name)
    return float(value) if isinstance(value, int | float) else None


def _last_step(track: Track) -> int:
    return track.log.rows[-1].step if track.log.rows and track.optimizer() is not None else -1
