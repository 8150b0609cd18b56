"""Cutting the tracer's evidence down to the few ops and rows that reproduce a failure."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from whynan.capsules import arguments, replay
from whynan.capsules.format import MAX_ORDER, MAX_TENSOR_BYTES, Argument, Derivative, SavedCall, Slice
from whynan.capsules.tensors import portable
from whynan.graph.evidence import Evidence
from whynan.repair.steps import Record, Step
from whynan.repair.trial import is_float
from whynan.results.codec import FormatError
from whynan.results.finding import Finding
from whynan.torch_internals.clean_thread import run_in_clean_thread
from whynan.torch_internals.operators import find_aten

NOT_KEPT = "the operands of the failing op were not kept"
PURE_BATCH_NORM = "_native_batch_norm_legit_functional.default"
"""It returns the running statistics, which may be all that overflowed."""
MAX_ROWS = 16
MAX_PRECURSOR_OPS = 12
MAX_PRECURSOR_BYTES = 16 << 20


@dataclass(frozen=True)
class Reproduction:
    """A slice that was seen to reproduce the failure from these tensors, or the reason that there is none."""

    slice: Slice | None = None
    tensors: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    why_no_slice: str = ""


def find_reproduction(finding: Finding, evidence: Evidence | None) -> Reproduction:
    """It never raises."""
    try:
        return run_in_clean_thread(lambda: _find_reproduction(finding, evidence))
    except Exception as error:
        return Reproduction(why_no_slice=f"cutting them out failed with {error!r}")


def _find_reproduction(finding: Finding, evidence: Evidence | None) -> Reproduction:
    if finding.cause in ("bad-input", "uninitialized"):
        return Reproduction(why_no_slice="no arithmetic made the bad value")
    if finding.cause == "inplace":
        return Reproduction(why_no_slice="the fault is in the order of a write, and not in any value")
    if evidence is None:
        return Reproduction(why_no_slice=NOT_KEPT)
    reasons: dict[Step, str] = {}
    for steps, derivative, max_bytes in _plans(finding, Record.of(evidence), evidence.bad):
        try:
            whole = _Builder().build(steps, derivative, evidence)
            for piece, tensors in (*_cuts(*whole, evidence.bad), whole):
                if sum(each.numel() * each.element_size() for each in tensors.values()) > max_bytes:
                    reasons[steps[-1]] = f"the operands exceed the limit of {max_bytes >> 20} MiB"
                    continue
                copies = {name: portable(tensor) for name, tensor in tensors.items()}
                if _recurs(piece, copies, is_whole=piece is whole[0]):
                    return Reproduction(piece, copies)
                reasons[steps[-1]] = "the failing op gave a finite result when it was run again on the CPU"
        except FormatError as error:
            reasons[steps[-1]] = str(error)
    return Reproduction(why_no_slice=next(iter(reasons.values()), NOT_KEPT))


@dataclass(frozen=True)
class _Differentiation:
    operand: Tensor
    gradient: Tensor | None
    order: int


def _plans(
    finding: Finding, record: Record, bad: Tensor
) -> Iterator[tuple[list[Step], _Differentiation | None, int]]:
    """The most telling first: from the precursors on, the user's op alone, one step of its derivative."""
    if (last := record.forward) and record.order <= MAX_ORDER:
        spans = [related.span() for related in finding.related if related.mechanism]
        chain = last.since([step for step in last.lineage() if step.place and step.place.span() in spans])
        chains = [(chain, MAX_PRECURSOR_BYTES)] if 1 < len(chain) <= MAX_PRECURSOR_OPS else []
        for steps, max_bytes in (*chains, ([last], MAX_TENSOR_BYTES)):
            for derivative in _derivatives(finding, record, last, bad):
                yield steps, derivative, max_bytes
    whole = find_aten(f"{finding.origin.op}.default") if finding.origin else None
    # The recorded call may be only the first part of what the user called, as for logdet.
    if last and whole and whole is not last.operator and not record.order:
        yield [dataclasses.replace(last, operator=whole, shapes=last.shapes[:1])], None, MAX_TENSOR_BYTES
    if last and last.name == "native_batch_norm" and (pure := find_aten(PURE_BATCH_NORM)):
        statistics = [each.shape for each in last.call.written()]
        yield (
            [dataclasses.replace(last, operator=pure, shapes=(*last.shapes, *statistics))],
            None,
            MAX_TENSOR_BYTES,
        )
    if record.culprit and record.culprit is not last:
        yield [record.culprit], None, MAX_TENSOR_BYTES


def _derivatives(
    finding: Finding, record: Record, last: Step, bad: Tensor
) -> Iterator[_Differentiation | None]:
    for operand in filter(is_float, last.call.inputs()):
        if record.order:
            yield _Differentiation(operand, record.gradient, record.order)
        elif finding.cause == "masked-branch":  # the selection passes back 0 for the bad elements
            yield _Differentiation(operand, (~bad).to(operand.dtype), 1)
    if not record.order:
        yield None


class _Builder:
    def __init__(self) -> None:
        self.ops: list[SavedCall] = []
        self.saved: dict[str, Tensor] = {}
        self._names: dict[int, str] = {}
        self._outputs: dict[Step, tuple[str, ...]] = {}
        self._numbers = itertools.count(1)

    def build(
        self, steps: list[Step], derivative: _Differentiation | None, evidence: Evidence
    ) -> tuple[Slice, dict[str, Tensor]]:
        for step in steps:
            self._add(step)
        wanted = None
        if derivative is not None:
            gradient = derivative.gradient
            fits = gradient is not None and gradient.shape == steps[-1].shapes[0]
            seed = self._save(gradient, "incoming") if gradient is not None and fits else None
            wanted = Derivative(
                inputs=(self._names[id(derivative.operand)],), gradient=seed, order=derivative.order
            )
        infinite = any(is_float(tensor) and tensor.isinf().any() for tensor in self.saved.values())
        piece = Slice(
            ops=tuple(self.ops),
            output=_failing_output(steps[-1], derivative, evidence),
            derivative=wanted,
            expects_nan=infinite and bool(evidence.result.isnan()),
            step=evidence.call.site.step,
            complex_tensors=tuple(name for name, tensor in self.saved.items() if tensor.is_complex()),
        )
        return piece, self.saved

    def _add(self, step: Step) -> None:
        source = " ".join(step.place.source.split()) if step.place else ""

        def encode(value: Any) -> Argument:
            return arguments.encode(value, lambda tensor: self._operand(step, tensor, source))

        args, kwargs = tuple(map(encode, step.call.args)), {k: encode(v) for k, v in step.call.kwargs.items()}
        self._outputs[step] = tuple(self._fresh(step.name.strip("_")) for _ in step.shapes)
        self.ops.append(
            SavedCall(
                name=step.operator.__name__,
                args=args,
                kwargs=kwargs,
                outputs=self._outputs[step],
                source=source,
            )
        )

    def _operand(self, step: Step, tensor: Tensor, source: str) -> str:
        maker, output = step.makers.get(id(tensor), (None, 0))
        if maker not in self._outputs:
            return self._save(tensor, "x")
        name = self._outputs[maker][output]
        if maker.shapes[output] != tensor.shape:
            args = (Argument(tensor=name), arguments.encode(list(tensor.shape), str))
            name = self._fresh("reshape")
            self.ops.append(
                SavedCall(name="reshape.default", args=args, kwargs={}, outputs=(name,), source=source)
            )
        self._names[id(tensor)] = name
        return name

    def _save(self, tensor: Tensor, stem: str) -> str:
        if id(tensor) not in self._names:
            self._names[id(tensor)] = self._fresh(stem)
            self.saved[self._names[id(tensor)]] = tensor
        return self._names[id(tensor)]

    def _fresh(self, stem: str) -> str:
        return f"{stem}_{next(self._numbers)}"


def _failing_output(step: Step, derivative: _Differentiation | None, evidence: Evidence) -> int:
    if derivative is None:
        return min(evidence.output, len(step.shapes) - 1)
    # The derivative of a spectrum is defined where that of the vectors is not.
    return {"_linalg_eigh": 1, "linalg_eig": 1, "_linalg_slogdet": 1}.get(step.name, 0)


def _cuts(piece: Slice, tensors: dict[str, Tensor], bad: Tensor) -> Iterator[tuple[Slice, dict[str, Tensor]]]:
    """The tensors with only the guilty rows: first cutting all that have as many rows, then each alone."""
    if bad.dim() == 0 or not bad.numel():
        return
    rows = bad.reshape(len(bad), -1).any(dim=1).nonzero().flatten()[:MAX_ROWS]
    batched = [name for name, tensor in tensors.items() if tensor.shape[:1] == bad.shape[:1]]
    if not batched or len(rows) in (0, len(bad)):
        return
    for names in [batched, *([name] for name in batched[:3] if len(batched) > 1)]:
        cut = {name: tensors[name][rows.to(tensors[name].device)] for name in names}
        yield dataclasses.replace(piece, rows=tuple(rows.tolist())), {**tensors, **cut}


def _recurs(piece: Slice, tensors: dict[str, Tensor], is_whole: bool) -> bool:
    try:
        replay.vet(piece, tensors)
        return replay.run(piece, tensors).recurs
    except FormatError:
        if is_whole:
            raise
        return False  # the op does not treat rows apart
