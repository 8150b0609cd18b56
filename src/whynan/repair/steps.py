"""The tracer's evidence as linked steps, which run again on other operands and write to nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, final

import torch
from torch import Tensor

from whynan.graph.calls import Call, leaves
from whynan.graph.evidence import Evidence
from whynan.graph.sites import place_of
from whynan.results.finding import Place
from whynan.torch_internals.operators import Operator, out_of_place
from whynan.values import storage_id

MAX_NEARBY = 128


@final
@dataclass(frozen=True, eq=False)
class Step:
    call: Call
    """With the operands as they were read."""
    operator: Operator
    """The call's op, or its out-of-place form."""
    shapes: tuple[torch.Size, ...]
    """Of the tensors that it returned."""
    makers: Mapping[int, tuple[Step, int]]
    """By `id` of an operand: the step that made all of it, and which output it was. Its shape may differ."""

    @property
    def name(self) -> str:
        return self.call.op.name

    @functools.cached_property
    def place(self) -> Place | None:
        return place_of(self.call.site)

    def maker(self, operand: Any) -> Step | None:
        return self.makers[id(operand)][0] if id(operand) in self.makers else None

    def lineage(self) -> list[Step]:
        """This step and those that led to it, oldest first."""
        found, waiting = {self}, [self]
        while waiting:
            fresh = {maker for maker, _ in waiting.pop().makers.values()} - found
            found |= fresh
            waiting += fresh
        return sorted(found, key=lambda step: step.call.site.clock)

    def since(self, first: list[Step]) -> list[Step]:
        """The steps on the paths from any of `first` to this one, oldest first."""
        between: list[Step] = []
        for step in self.lineage():
            if step in first or any(maker in between for maker, _ in step.makers.values()):
                between.append(step)
        return between

    def run(self, swap: Callable[[Any], Any] = lambda value: value, /, **arguments: Any) -> list[Tensor]:
        """The op's tensors, with `swap(value)` for each operand and with the named arguments replaced."""
        named = self.call.substituted(lambda _, value: _unshared(self.call, swap(value))).named()
        results = self.operator(**{**named, **arguments})
        return [result for result in leaves(results) if isinstance(result, Tensor)]

    def run_on(self, recorded: Sequence[Any], given: Sequence[Any], /, **arguments: Any) -> Tensor:
        """The op's first tensor, with each of `given` in the place of that one of `recorded`."""
        swaps = dict(zip(map(id, recorded), given, strict=True))
        return self.run(lambda value: swaps.get(id(value), value), **arguments)[0]


def _unshared(call: Call, value: Any) -> Any:
    # Batch norm writes to its statistics without declaring it.
    return value.clone() if call.op.schema.written and isinstance(value, Tensor) else value


def run_chain(chain: list[Step], first: Callable[[Step], list[Tensor]]) -> Tensor:
    """The last step's result, with the oldest run by `first` and each other on what comes of that."""
    results = {chain[0]: first(chain[0])}
    for step in chain[1:]:

        def swap(value: Any, step: Step = step) -> Any:
            maker, output = step.makers.get(id(value), (None, 0))
            return results[maker][output].reshape(value.shape) if maker in results else value

        results[step] = step.run(swap)
    return results[chain[-1]][0]


@dataclass(frozen=True)
class Record:
    """What can be run again of one source's evidence. Each part is None where it was not kept."""

    culprit: Step | None = None
    """The call that made the bad value."""
    forward: Step | None = None
    """The call that the user wrote: the culprit, or the one whose derivative the culprit is part of."""
    gradient: Tensor | None = None
    order: int = 0
    """Which derivative failed; 0 in the forward pass."""
    nearby: tuple[Step, ...] = ()
    """Other calls of the same function in the same optimizer step, the nearest first. They are not linked."""
    part: str = ""
    """Where the tensors were cut down, words that say how far."""

    @classmethod
    def of(cls, evidence: Evidence | None, recent: Sequence[Call] = ()) -> Record:
        if evidence is None:
            return cls()
        steps = dict(_link(evidence, recent))
        site = evidence.call.site
        culprit, nearby = steps.get(site.clock), _nearby(evidence, recent)
        if site.code is not None or site.node is None:  # this covers a backward pass that the user wrote
            return cls(culprit, culprit, nearby=nearby)
        forward = steps.get(site.home.clock)
        return cls(culprit, forward, evidence.gradient if site.order == 1 else None, site.order, nearby)


def _nearby(evidence: Evidence, recent: Sequence[Call]) -> tuple[Step, ...]:
    home = evidence.call.site.home
    calls = [call for call in recent if call.site.code is home.code and call.site.step == home.step]
    calls.sort(key=lambda call: abs(call.site.clock - home.clock))
    return tuple(step for call in calls[:MAX_NEARBY] if (step := _step(evidence, call, {})))


_Made = dict[int, tuple[Step | None, int, Tensor]]
"""By storage: the step that last wrote it, which of its outputs that was, and the output."""


def _link(evidence: Evidence, recent: Sequence[Call]) -> Iterator[tuple[int, Step]]:
    # A second derivative may read nothing that the user's own call made.
    home = next((call for call in recent if call.site is evidence.call.site.home), None)
    every = (home, *evidence.ancestors, evidence.forward or _from_saved(evidence), evidence.call)
    latest: _Made = {}
    for clock, call in sorted({call.site.clock: call for call in every if call}.items()):
        if step := _step(evidence, call, latest):
            yield clock, step
        for output, made in enumerate(call.outputs()):
            latest[storage_id(made)] = (step, output, made)


def _step(evidence: Evidence, call: Call, latest: _Made) -> Step | None:
    whole = _as_recorded(evidence, call) if call.func is not None and call.repeatable else None
    if whole is None or (operator := out_of_place(call.func)) is None:
        return None
    makers = {}
    for read, kept in zip(call.inputs(), whole.inputs(), strict=True):
        maker, output, made = latest.get(storage_id(read), (None, 0, read))
        if maker is not None and _same_elements(read, made):
            makers[id(kept)] = (maker, output)
    returned = [each for each in leaves(call.result) if isinstance(each, Tensor)] or call.outputs()
    return Step(whole, operator, tuple(each.shape for each in returned), makers)


def _from_saved(evidence: Evidence) -> Call | None:
    """A pointwise forward call that has left the tape, from the tensors that autograd saved of it."""
    site, saved = evidence.call.site.node, dict(evidence.saved)
    if site is None or site.node is not None or not site.op.pointwise or site.op.schema.written:
        return None
    if site.op.name == "sqrt" and "result" in saved:
        saved["self"] = saved["result"].square()
    if not saved or not all(name in saved for name in site.op.schema.arguments):
        return None
    args = tuple(saved[name] for name in site.op.schema.arguments)
    return Call(site, args, {}, site.op.func(*args), {id(tensor): tensor for tensor in args})


def _as_recorded(evidence: Evidence, call: Call) -> Call | None:
    whole = evidence.as_recorded(call)
    if whole is None and call.op.name in ("addcdiv", "native_batch_norm") and call.written():
        # These overwrite the weights or the running statistics, and fail whatever those were.
        zeros = {id(weight): torch.zeros_like(weight) for weight in call.written()}
        return evidence.as_recorded(call._replace(copies={**(call.copies or {}), **zeros}))
    return whole


def _same_elements(view: Tensor, made: Tensor) -> bool:
    if any(each.layout != torch.strided or each.is_nested for each in (view, made)):
        return False
    if (view.dtype, view.numel(), view.storage_offset()) != (made.dtype, made.numel(), made.storage_offset()):
        return False
    same_layout = (view.shape, view.stride()) == (made.shape, made.stride())
    return (
        same_layout or (view.is_contiguous() and made.is_contiguous())
    ) and view.is_conj() == made.is_conj()
