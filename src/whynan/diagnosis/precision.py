"""Redoing recorded ops in float64, to tell a problem of precision from one of mathematics."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from whynan.graph.calls import Call
from whynan.graph.evidence import Evidence
from whynan.values import CHECKED, Index, floats, storage_id

MAX_ELEMENTS = 1 << 24


def widened(call: Call) -> Call:
    """`call` on float64 or complex128 operands, asking for such a result too."""
    wide = call.substituted(lambda _, value: value if floats(value) is None else value.to(_wide(value.dtype)))

    def retyped(value: Any) -> Any:
        return _wide(value) if isinstance(value, torch.dtype) and value in CHECKED else value

    return wide._replace(
        args=tuple(map(retyped, wide.args)), kwargs={k: retyped(v) for k, v in wide.kwargs.items()}
    )


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64


def float64_avoids(evidence: Evidence, index: Index) -> bool | None:
    """Whether the element is finite once the recorded ops that led to it are all redone in float64."""
    calls = [*evidence.ancestors, *([evidence.forward] if evidence.forward else [])]
    calls = sorted({call.site.clock: call for call in calls}.values(), key=lambda call: call.site.clock)
    tensors = (t for call in (*calls, evidence.call) for t in (*call.inputs(), *call.outputs()))
    if (
        evidence.result.dtype == _wide(evidence.result.dtype)
        or sum(t.numel() for t in tensors) > MAX_ELEMENTS
    ):
        return None
    replay = _Replay(evidence)
    for call in calls:
        for part in call.parts():
            replay.redo(part)
    outputs = replay.redo(evidence.call)
    return None if outputs is None else bool(outputs[evidence.output][index].isfinite())


class _Replay:
    """Keeps a wide shadow of each storage that a redone op wrote, so that views of it work."""

    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._shadows: dict[int, Tensor] = {}

    def redo(self, call: Call) -> list[Tensor] | None:
        try:
            if not call.repeatable or call.op.name == "set":
                raise LookupError
            outputs = widened(call.substituted(lambda name, v: self._operand(call, name, v))).rerun(
                lambda _, v: v
            )
            for narrow, wide in zip(call.outputs(), outputs, strict=True):
                if floats(narrow) is not None:
                    self._view(self._shadow(narrow), narrow).copy_(wide)
        except (LookupError, RuntimeError, ValueError):  # later ops then use what was recorded
            for narrow in call.outputs():
                self._shadows.pop(storage_id(narrow), None)
            return None
        return outputs

    def _operand(self, call: Call, name: str, value: Any) -> Any:
        if not isinstance(value, Tensor) or name in call.op.unread:
            return value
        if value.dtype in CHECKED and (shadow := self._shadows.get(storage_id(value))) is not None:
            return self._view(shadow, value)
        if (kept := self._evidence.intact(call, value)) is None:
            raise LookupError
        return kept

    def _shadow(self, tensor: Tensor) -> Tensor:
        """The whole storage, as real numbers."""
        if storage_id(tensor) not in self._shadows:
            real = tensor.new_empty(0, dtype=tensor.dtype.to_real()).set_(tensor.untyped_storage())
            if real.numel() > MAX_ELEMENTS:
                raise LookupError
            self._shadows[storage_id(tensor)] = real.to(torch.float64, copy=True)
        return self._shadows[storage_id(tensor)]

    @staticmethod
    def _view(shadow: Tensor, tensor: Tensor) -> Tensor:
        flat = torch.view_as_complex(shadow.view(-1, 2)) if tensor.is_complex() else shadow
        view = flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return view.conj() if tensor.is_conj() else view
