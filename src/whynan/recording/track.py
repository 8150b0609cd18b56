"""Everything recorded about one optimizer: what to sample when, and what came of it."""

from __future__ import annotations

import dataclasses
import functools
import math
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import get_args

import torch
from torch import Tensor
from torch.optim import Optimizer

from whynan.recording.activations import Activations
from whynan.recording.batched_read import BatchedRead, rescale_inf_norms
from whynan.recording.divergence import Forecaster
from whynan.recording.headroom import HALF_MAX
from whynan.recording.log import Key, Log, Row
from whynan.results.history import MAX_LAYERS, OptimizerRecord, Quantity, Series
from whynan.torch_internals.tensors import norms
from whynan.values import floats

EVERY = 16
"""Loss, rate and gradients are kept at every step. The rest is sampled once in so many steps."""
BURST = 8
"""So many steps in a row are sampled at the start, and after the loss or the gradient reaches a new high."""
PROBES = 128
"""How many elements of each parameter stand for it when an update is measured."""
LATEST_RESETS = 8
"""How many checks decide whether gradients go unreset, as they do with one zero_grad for each epoch."""


@dataclass
class Sample:
    """Magnitudes on their way from the device, each list with the ids of the parameters it tells of."""

    lists: dict[str, tuple[Sequence[int], list[float]]] = field(default_factory=dict)
    probes: dict[int, Tensor] = field(default_factory=dict)
    half: set[int] = field(default_factory=set)

    def of(self, name: str) -> Iterable[tuple[int, float]]:
        return zip(*self.lists.get(name, ((), ())), strict=True)


class Track:
    def __init__(self, optimizer: Optimizer, record: OptimizerRecord) -> None:
        self.optimizer = weakref.ref(optimizer)
        self.record = record
        self.log = Log()
        self.forecaster = Forecaster()
        self.layers: dict[int, str] = {}
        self.limits: dict[Quantity, float] = {}
        self.count = 0
        self._order: dict[str, int] = {}
        self._burst_until = BURST
        self._highs = [math.inf, math.inf]
        self._probes: dict[int, Tensor] = {}
        self._shares: dict[int, float] = {}
        self._leftovers: dict[int, Tensor] | None = None
        self._stale: deque[set[str]] = deque(maxlen=LATEST_RESETS)
        self._shapes: dict[int, torch.Size] = {}

    @property
    def due(self) -> bool:
        """Whether the step now under way is to be sampled in full."""
        return self.count % EVERY == 0 or self.count < self._burst_until

    def name_layers(self, parameters: Sequence[Tensor], names: dict[int, str]) -> None:
        for name in names.values():
            if len(self._order) < MAX_LAYERS:
                self._order.setdefault(name, len(self._order))
        last = next(reversed(self._order), "")
        self.layers = {key: name if name in self._order else last for key, name in names.items()}
        self._shapes = {id(p): p.shape for p in parameters}
        sizes = {key: weight.numel() for key, weight in _weights(parameters).items()}
        self._shares = {key: math.sqrt(max(size / PROBES, 1)) for key, size in sizes.items()}
        dtypes = {p.dtype for p in parameters if p.is_floating_point()} or {torch.float32}
        self.limits = dict.fromkeys(get_args(Quantity), min(torch.finfo(dtype).max for dtype in dtypes))

    def pass_to(self, optimizer: Optimizer, parameters: Sequence[Tensor]) -> bool:
        """Follow another optimizer from here on, if its parameters are these or shaped like them."""
        if [parameter.shape for parameter in parameters] != list(self._shapes.values()):
            return False
        self.optimizer = weakref.ref(optimizer)
        if list(map(id, parameters)) != list(self._shapes):
            names = {id(new): self.layers[old] for new, old in zip(parameters, self._shapes, strict=True)}
            self.name_layers(parameters, names)
            self._probes, self._leftovers = {}, None
        return True

    def look_for_leftovers(self, parameters: Sequence[Tensor]) -> None:
        """Before a backward pass, measure what the gradients still hold.

        They were reset if they were empty before any one pass of the step, which is what tells a
        missing zero_grad from accumulation. Values decide, since `.data.zero_()` leaves no other trace.
        """
        before, self._leftovers = self._leftovers, {}
        for parameter in parameters:
            key = id(parameter)
            if (before is None or key in before) and (gradient := floats(parameter.grad)) is not None:
                size = norms([gradient])[0]
                self._leftovers[key] = size if before is None else torch.minimum(size, before[key])

    def forget(self) -> None:
        self._leftovers = None

    def request(self, read: BatchedRead, parameters: Sequence[Tensor], seen: Activations | None) -> Sample:
        sample = Sample()
        if not (self.due or self._probes):
            return sample
        weights = _weights(parameters)
        probes = _probe(weights)
        changes = self._changes(probes)
        sample.lists["update"] = list(changes), read.norms(list(changes.values()))
        if not self.due:
            return sample
        sample.probes = probes
        sample.lists["weight"] = list(weights), read.norms(list(weights.values()))
        pending = {"leftover": self._leftovers} if self._leftovers is not None else {}
        if seen is not None:
            pending |= {"activation": seen.outputs, "input": seen.inputs}
            sample.half = seen.half
        for name, tensors in pending.items():
            keys = [key for key in tensors if key in self.layers]
            sample.lists[name] = keys, read.scalars([tensors[key] for key in keys])
        return sample

    def _changes(self, probes: dict[int, Tensor]) -> dict[int, Tensor]:
        return {
            key: probes[key] - old.to(probes[key])
            for key, old in self._probes.items()
            if key in probes and old.shape == probes[key].shape
        }

    def measure_last_update(self, parameters: Sequence[Tensor]) -> None:
        """Measure the latest update now. The next step would, but after a ruinous update there is none."""
        changes, read = self._changes(_probe(_weights(parameters)) if self._probes else {}), BatchedRead()
        sizes = read.norms(list(changes.values()))
        read.complete()
        rescale_inf_norms(sizes, list(changes.values()))
        if any(sizes):
            self._note_update(zip(changes, sizes, strict=True))

    def _note_update(self, changes: Iterable[tuple[int, float]]) -> None:
        self.log.rows[-1].values |= self._norms(
            "update", ((k, size * self._shares[k]) for k, size in changes)
        )

    def rescale_weight_norms(self, sample: Sample, parameters: Sequence[Tensor]) -> None:
        keys, found = sample.lists.get("weight", ((), []))
        if math.inf in found:
            weights = _weights(parameters)
            rescale_inf_norms(found, [weights[key] for key in keys])

    def enter(self, step: int, values: dict[Key, float], sample: Sample) -> Row:
        for quantity in ("gradient", "weight"):
            values |= self._norms(quantity, sample.of(quantity))
        values |= self._peaks("activation", sample.of("activation"))
        if inputs := self._peaks("input", sample.of("input")):
            values["input", None] = inputs["input", None]
        if self.log.rows:  # an update shows only in the next step's weights
            self._note_update(sample.of("update"))
        if "leftover" in sample.lists:
            self._note_resets({self.layers[key] for key, size in sample.of("leftover") if size != 0})
        if sample.half:
            self.limits["activation"] = HALF_MAX
        row = Row(self.count, step, values)
        self.log.append(row)
        self.count += 1
        self._probes, self._leftovers = sample.probes, None
        self._burst_after_a_new_high(values)
        return row

    def _norms(self, quantity: Quantity, sizes: Iterable[tuple[int, float]]) -> dict[Key, float]:
        parts: dict[Key, list[float]] = defaultdict(list)
        for key, size in sizes:
            parts[quantity, self.layers[key]].append(size)
        totals = {key: math.hypot(*part) for key, part in parts.items()}
        return {(quantity, None): math.hypot(*totals.values()), **totals} if totals else {}

    def _peaks(self, quantity: Quantity, sizes: Iterable[tuple[int, float]]) -> dict[Key, float]:
        peaks: dict[Key, float] = {}
        for key, size in sizes:
            if math.isfinite(size):  # a mask's -inf is no magnitude
                for layer in (None, self.layers[key]):
                    peaks[quantity, layer] = max(size, peaks.get((quantity, layer), 0.0))
        return peaks

    def _note_resets(self, stale: set[str]) -> None:
        self._stale.append(stale)
        counts = Counter(layer for layers in self._stale for layer in layers)
        often = [layer for layer, count in counts.items() if 2 * count >= len(self._stale)]
        self.record = dataclasses.replace(
            self.record,
            resets_checked=self.record.resets_checked + 1,
            resets_missed=self.record.resets_missed + bool(stale),
            never_reset=tuple(sorted(often, key=self._order.__getitem__)),
        )

    def _burst_after_a_new_high(self, values: dict[Key, float]) -> None:
        for index, size in enumerate((values.get(("loss", None)), values.get(("gradient", None)))):
            if size is not None and math.isfinite(size := abs(size)):
                high = size if self._highs[index] == math.inf else self._highs[index]
                if size > 2 * high:
                    self._burst_until = self.count + BURST
                self._highs[index] = max(size, 0.997 * high)

    def series(self, index: int) -> list[Series]:
        def place(series: Series) -> tuple[int, int]:
            layer = -1 if series.layer is None else self._order[series.layer]
            return get_args(Quantity).index(series.quantity), layer

        return sorted(self.log.series(index).values(), key=place)


def _weights(parameters: Sequence[Tensor]) -> dict[int, Tensor]:
    return {id(p): values for p in parameters if (values := floats(p)) is not None}


def _probe(weights: dict[int, Tensor]) -> dict[int, Tensor]:
    return {key: t.take(_spread(t.numel(), t.device)) for key, t in weights.items() if t.numel()}


@functools.lru_cache(maxsize=256)
def _spread(size: int, device: torch.device) -> Tensor:
    """Return indices spread evenly over a tensor. Golden-ratio strides never line up with its rows."""
    golden = (math.sqrt(5) - 1) / 2
    picks = range(size) if size <= PROBES else [int(n * golden % 1 * size) for n in range(PROBES)]
    return torch.tensor(picks, device=device)
