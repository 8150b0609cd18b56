"""Computing a step's loss and gradients again from its recorded calls, with some operands altered."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from whynan.graph.calls import Call
from whynan.graph.evidence import Evidence
from whynan.ops.traits import BRINGS_IN
from whynan.repair.steps import Step
from whynan.repair.trial import UNFIT, is_float
from whynan.torch_internals.autograd import nodes_behind
from whynan.torch_internals.clean_thread import derivatives
from whynan.torch_internals.operators import out_of_place
from whynan.tracing.graph import SITE
from whynan.values import storage_id

MAX_BYTES = 128 << 20
"""Of the operands and results of the calls that are run again, each time that they occur."""
TESTS = ("isnan", "isinf", "isposinf", "isneginf", "nan_to_num", "eq", "ne")

Alter = Callable[[Step, bool], dict[str, Any]]
"""Arguments to replace in a step. It is told whether the program tests that step's result for bad values."""


class _CannotRepeat(Exception):
    pass


@dataclass(frozen=True)
class Rehearsal:
    calls: Sequence[Call]
    """The latest of those that led to the loss, oldest first."""
    loss: Tensor
    differentiated: frozenset[int]
    """The clocks of the calls that have a node in the loss's graph."""
    leaves: frozenset[int]
    """The storages of the tensors that get a gradient."""
    evidence: Evidence

    @classmethod
    def of(cls, loss: Tensor, recent: Sequence[Call], evidence: Evidence) -> Rehearsal | None:
        """None where the loss depends on a recorded derivative or on a custom Function's own."""
        nodes = list(nodes_behind([loss]))
        if any(isinstance(node, BackwardCFunction) for node in nodes):
            return None
        wanted, size, calls = {storage_id(loss)}, 0, []
        for call in reversed(recent):
            if wanted.isdisjoint(map(storage_id, call.outputs())):
                continue
            size += sum(each.untyped_storage().nbytes() for each in (*call.inputs(), *call.outputs()))
            if size > MAX_BYTES or call.site.step != evidence.call.site.step:
                break
            if call.site.node is not None:
                return None
            wanted.update(map(storage_id, call.inputs()))
            calls.append(call)
        sites = (node.metadata.get(SITE) for node in nodes)
        return cls(
            calls[::-1],
            loss.data,
            frozenset(site.clock for site in sites if site),
            frozenset(storage_id(node.variable) for node in nodes if hasattr(node, "variable")),
            evidence,
        )

    def is_finite(self, alter: Alter) -> bool | None:
        """Whether the loss and its gradients come out finite. None if the calls cannot be run again."""
        memory = _Memory(self)
        tests = (call for call in self.calls if call.op.name in TESTS)
        tested = {storage_id(operand) for call in tests for operand in call.inputs()}
        try:
            for call in self.calls:
                if step := memory.step_for(call):
                    is_tested = not tested.isdisjoint(map(storage_id, call.outputs()))
                    memory.write(call, step, _run(step, alter(step, is_tested)))
            loss = memory.read(self.loss)
            gradients = derivatives(loss, memory.variables, None, 1)
            values = [each.coalesce().values() if each.is_sparse else each for each in (loss, *gradients)]
            is_finite = all(bool(each.isfinite().all()) for each in values)
        except (_CannotRepeat, *UNFIT):
            return None
        # There is no gradient under torch.func, whose nodes are not tied to calls.
        return is_finite if gradients else None


def _run(step: Step, arguments: dict[str, Any]) -> list[Tensor]:
    if step.name == "copy":  # its out-of-place form has no derivative
        return [step.call.get("src").expand_as(step.call.get("self"))]
    return step.run(**arguments)


class _Memory:
    """A flat copy of each storage that was computed again. Views are not recorded, but strides tell them."""

    def __init__(self, rehearsal: Rehearsal) -> None:
        self.variables: list[Tensor] = []
        self._rehearsal = rehearsal
        self._storages: dict[int, Tensor] = {}
        self._makers: dict[int, Step] = {}
        self._drawn = {storage_id(t) for c in rehearsal.calls if not c.repeatable for t in c.outputs()}

    def step_for(self, call: Call) -> Step | None:
        """The call on the new values, or None where what it made is to be read as recorded."""
        is_differentiated = call.site.clock in self._rehearsal.differentiated
        is_drawn = not self._drawn.isdisjoint(map(storage_id, call.outputs()))
        if not is_differentiated and (is_drawn or call.op.name in BRINGS_IN):
            return None
        operator = out_of_place(call.func) if call.repeatable else None
        if operator is None:
            raise _CannotRepeat
        makers = {}

        def current(name: str, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            fresh = self._operand(call, value, is_read=name not in call.op.unread)
            fresh = fresh if is_differentiated else fresh.detach()
            if maker := self._makers.get(storage_id(value)):
                makers[id(fresh)] = (maker, 0)
            return fresh

        whole = call.substituted(current)
        if is_differentiated and not any(each.requires_grad for each in whole.inputs()):
            # What it was differentiated for came from before these calls.
            self.variables += [each.requires_grad_() for each in whole.inputs() if is_float(each)]
        return Step(whole, operator, (), makers)

    def read(self, recorded: Tensor) -> Tensor:
        storage = self._storages.get(storage_id(recorded))
        if storage is None or storage.dtype != recorded.dtype or recorded.is_conj():
            raise _CannotRepeat
        return storage.as_strided(recorded.shape, recorded.stride(), recorded.storage_offset())

    def write(self, call: Call, step: Step, results: list[Tensor]) -> None:
        for recorded, result in zip(call.outputs(), results, strict=False):
            if result.shape != recorded.shape:  # a mask now selects other elements
                raise _CannotRepeat
            key = storage_id(recorded)
            length = recorded.untyped_storage().nbytes() // recorded.element_size()
            self._storages[key] = self._storages.get(key, recorded.as_strided([length], [1], 0)).clone()
            self._makers[key] = step
            self.read(recorded).copy_(result)

    def _operand(self, call: Call, recorded: Tensor, is_read: bool) -> Tensor:
        if storage_id(recorded) in self._storages:
            return self.read(recorded)
        kept = self._rehearsal.evidence.intact(call, recorded) if is_read else recorded
        if kept is None:
            raise _CannotRepeat
        kept = kept.detach()
        if storage_id(recorded) in self._rehearsal.leaves:
            self.variables.append(kept.requires_grad_())
        return kept
