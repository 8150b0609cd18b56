"""Choosing the track that records each optimizer. A program may make any number, and only a few are kept."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from whynan.events.listener import StepCounter
from whynan.models import ModelFinder, parameters_of
from whynan.recording.layers import layer_names
from whynan.recording.track import Track
from whynan.results.finding import Place
from whynan.results.history import MAX_OPTIMIZERS, OptimizerRecord
from whynan.weak_maps import WeakMap

MAX_IDLE_STEPS = 256
"""After so many steps without an update, a live optimizer's track may be given to a new one."""


class _Creation(NamedTuple):
    step: int = -1
    place: Place | None = None
    rate: float | None = None


class Tracks:
    def __init__(
        self, steps: StepCounter, models: ModelFinder, users_line: Callable[[], Place | None]
    ) -> None:
        self.all: list[Track] = []
        self._steps = steps
        self._models = models
        self._users_line = users_line
        self._creations: WeakMap[Optimizer, _Creation] = WeakMap()

    def __iter__(self) -> Iterator[Track]:
        return iter(self.all)

    def on_this_thread(self) -> list[Track]:
        """Return the tracks whose gradients may be read. Reading `grad` as another thread sets it crashes."""
        return [track for track in self.all if track.thread == threading.get_ident()]

    def note_creation(self, optimizer: Optimizer) -> None:
        rates = [rate for group in optimizer.param_groups if isinstance(rate := group.get("lr"), int | float)]
        initial = float(max(rates)) if rates else None
        self._creations[optimizer] = _Creation(self._steps.finished, self._users_line(), initial)

    def has_lbfgs(self) -> bool:
        known = [*self._creations.live_keys(), *(track.optimizer() for track in self.all)]
        return any(isinstance(optimizer, LBFGS) for optimizer in known)

    def of(self, optimizer: Optimizer, parameters: list[Tensor]) -> Track | None:
        """Return an optimizer's track, with its layers named, or None if there is no room for another."""
        track = next((track for track in self.all if track.optimizer() is optimizer), None)
        track = track or self._predecessor(optimizer, parameters) or self._new(optimizer)
        if track and (not track.limits or any(id(parameter) not in track.layers for parameter in parameters)):
            track.name_layers(parameters, layer_names(self._models.owners(parameters), parameters))
        if track:
            track.thread = threading.get_ident()
        return track

    def _predecessor(self, optimizer: Optimizer, parameters: list[Tensor]) -> Track | None:
        """Return the track to carry on, where a loop makes the same optimizer anew for each round."""
        creation = self._creations.get(optimizer) or _Creation()
        if creation.place is None:
            return None
        for track in self.all:
            is_alike = (track.record.created, track.record.initial_lr) == (creation.place, creation.rate)
            is_retired = track.log.rows and track.log.rows[-1].step < creation.step
            is_free = track.thread == threading.get_ident() or track.optimizer() is None
            if is_alike and is_retired and is_free and track.pass_to(optimizer, parameters):
                return track
        return None

    def _new(self, optimizer: Optimizer) -> Track | None:
        if len(self.all) == MAX_OPTIMIZERS:
            idle = min(self.all, key=_last_step)
            if idle.optimizer() is not None and _last_step(idle) >= self._steps.finished - MAX_IDLE_STEPS:
                return None
            self.all.remove(idle)
        creation = self._creations.get(optimizer) or _Creation()
        record = OptimizerRecord(
            kind=type(optimizer).__name__ if isinstance(optimizer, Optimizer) else "ByHand",
            momentum=_setting(optimizer, "momentum"),
            weight_decay=_setting(optimizer, "weight_decay"),
            eps=_setting(optimizer, "eps"),
            float16_elements=sum(
                each.numel() for each in parameters_of(optimizer) if each.dtype == torch.float16
            ),
            created=creation.place,
            initial_lr=creation.rate,
            stepped=self._users_line() if isinstance(optimizer, Optimizer) else None,
        )
        self.all.append(track := Track(optimizer, record))
        return track


def _setting(optimizer: Optimizer, name: str) -> float | None:
    value = getattr(optimizer, "defaults", {}).get(name)
    return float(value) if isinstance(value, int | float) else None


def _last_step(track: Track) -> int:
    return track.log.rows[-1].step if track.log.rows and track.optimizer() is not None else -1
