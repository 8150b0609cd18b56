"""Where several masks meet: which of them is causal, and what comes of making only some finite."""

from __future__ import annotations

import ast
import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from whynan.repair.context import RewriteContext
from whynan.repair.source import SourceFile
from whynan.repair.steps import Step
from whynan.repair.usage import usage
from whynan.repair.variables import expanded

MAX_COMBINED = 3
_CAUSAL = re.compile(r"\btri[ul]|causal|subsequent|future", re.IGNORECASE)


@dataclass(frozen=True)
class Mask:
    """One infinity in the user's source."""

    file: SourceFile
    node: ast.expr
    sign: int
    steps: tuple[Step, ...]
    """The recorded calls that took it in. A mask that was made long before has none."""

    @classmethod
    def of(cls, context: RewriteContext, file: SourceFile, node: ast.expr, sign: int) -> Mask:
        lineage = context.record.forward.lineage() if context.record.forward else []
        nodes = {step: ref.node for step in lineage if (ref := context.locate_call(step))}
        taker = next((outer for outer in file.ancestors(node) if outer in nodes.values()), None)
        return cls(file, node, sign, tuple(step for step in nodes if nodes[step] is taker))

    @property
    def is_causal(self) -> bool:
        recorded = (tensor for step in self.steps for tensor in step.call.inputs())
        return any(map(_is_triangular, recorded)) or any(map(_CAUSAL.search, self._words()))

    def _words(self) -> Iterator[str]:
        """The names that say where it goes, without those of the scores, which may hold other masks."""
        file = self.file
        use = usage(file, next((n for n in file.ancestors(self.node) if isinstance(n, ast.Call)), None))
        if use and use.name in ("masked_fill", "where"):
            if condition := use.argument(use.name == "masked_fill", "mask", "condition"):
                yield from (ast.unparse(n) for n in expanded(file, condition) if isinstance(n, ast.expr))
        else:
            yield file.text_of(file.statement(self.node))


def _is_triangular(mask: Tensor) -> bool:
    if mask.dtype != torch.bool or mask.dim() < 2 or not 1 < mask.shape[-2] <= mask.shape[-1]:
        return False
    rows, columns = mask.shape[-2:]
    future = mask.new_ones(rows, columns).triu(1 + columns - rows)
    return bool((mask == future).all() or (mask != future).all())


def selections(masks: Sequence[Mask]) -> list[Sequence[Mask]]:
    """The parts of `masks` to try making finite: without a causal one first, and the fewest first."""
    causal = {mask for mask in masks if mask.is_causal}
    sizes = range(1, min(len(masks), MAX_COMBINED + 1))
    parts = (part for size in sizes for part in itertools.combinations(masks, size))
    return sorted(parts, key=lambda part: not causal.isdisjoint(part))


def finite(value: Any, size: float) -> Any:
    if isinstance(value, Tensor):
        return value.where(~value.isinf(), value.detach().sign() * size)
    return math.copysign(size, value) if math.isinf(value) else value


def remade(last: Step, operand: Any, masks: Sequence[Mask], size: float) -> Any:
    """An operand of `last` as it would have been with `size` for the infinity of each of `masks`."""
    first = [step for mask in masks for step in mask.steps]
    results: dict[Step, list[Tensor]] = {}

    def swap(step: Step, value: Any) -> Any:
        maker, output = step.makers.get(id(value), (None, 0))
        if maker in results:
            return results[maker][output].reshape(value.shape)
        is_number = isinstance(value, float) or (isinstance(value, Tensor) and value.dim() == 0)
        return finite(value, size) if step in first and is_number and math.isinf(value) else value

    for step in last.since(first)[:-1]:
        results[step] = step.run(functools.partial(swap, step))
    return swap(last, operand)
