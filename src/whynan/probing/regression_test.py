"""The lines that a user can paste into a test, to call the function on a failing input."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from whynan.batches import SCALARS, tensors_in
from whynan.probing.bounds import is_searchable, span_of
from whynan.probing.calling import ProbedFunction
from whynan.probing.describing import block_around, literal, subscript, values_in
from whynan.probing.space import InputSpace, Point, SearchedTensor

MAX_SPELLED = 96
"""A tensor with more elements is written as a change to the example."""
WIDTH = 86
_NOT_SPELLED = "# The input cannot be given in a few lines. Keep it with torch.save(error.inputs, ...)."


class CallSpelling(NamedTuple):
    """How the user called `probe`."""

    function: str | None
    """An expression for it, if the caller has one."""
    has_one_tensor: bool
    """Whether `inputs` was a tensor, and not a tuple."""
    seed: int


def is_spelled_out(space: InputSpace) -> bool:
    """Return whether a test would have each searched element in it."""
    return all(_is_small(space.inputs[each.argument]) for each in space.searched)


def regression_test(probed: ProbedFunction, point: Point, call: CallSpelling) -> str:
    """Return the lines. With None for each range, `probe` tries only the input that it is given."""
    space, function, rows, arguments = probed.space, call.function or "function", list[str](), []
    taken = {function.partition(".")[0], "torch", "whynan", "copy", "example"}
    for position, value in enumerate(space.build(point).arguments):
        variable = re.sub(r"\W+", "_", space.names[position]).strip("_")
        variable += "_" * (variable in taken)
        source = "example" if call.has_one_tensor else f"example[{position}]"
        if own := _assignments(space, position, point, value, variable, source):
            rows += own
        arguments.append(variable if own else _scalar(value) if type(value) in SCALARS else source)
    probed.call(point)
    seeding = f", seed={call.seed}" if call.seed and probed.state.has_drawn() else ""
    rows.append(
        f"whynan.probe({function}, [{', '.join(arguments)}], ranges={[None] * len(arguments)}{seeding})"
    )
    unknown = [] if call.function else ["`function`"]
    unknown += ["`example`"] if any(re.search(r"\bexample\b", row) for row in rows) else []
    comment = [f"# For {' and '.join(unknown)}, put what you gave to probe."] if unknown else []
    return _NOT_SPELLED if _NOT_SPELLED in rows else "\n".join([*comment, *map(_wrapped, rows)])


def _assignments(
    space: InputSpace, position: int, point: Point, value: Any, variable: str, source: str
) -> list[str]:
    """Return the lines that make one argument, or none if that of the example serves."""
    if _is_small(value):
        options = [] if value.is_cpu else [f'device="{value.device}"']
        options += ["requires_grad=True"] if value.requires_grad else []
        literal_text = _tensor(value.tolist(), value.dtype, *options)
        return [f"{variable} = {literal_text}{'' if value.is_leaf else '.clone()'}"]
    if not (writes := list(_writes(space, position, point, variable))):
        return []
    if isinstance(value, Tensor):
        return [f"{variable} = {source}.clone()", *writes]
    can_be_copied = all(each.is_leaf for each in tensors_in(value))
    return [f"{variable} = copy.deepcopy({source})", *writes] if can_be_copied else [_NOT_SPELLED]


def _scalar(value: Any) -> str:
    return f'float("{value}")' if type(value) is float and not math.isfinite(value) else repr(value)


def _is_small(value: Any) -> bool:
    is_plain = isinstance(value, Tensor) and is_searchable(value)
    return is_plain and value.numel() <= MAX_SPELLED and span_of(value) is not None


def _writes(space: InputSpace, position: int, point: Point, variable: str) -> Iterator[str]:
    for tensor in (each for each in space.searched if each.argument == position):
        values = values_in(tensor, point)
        if (changed := np.asarray(values != values_in(tensor, space.example))).any():
            index = block_around(changed)
            path = variable + tensor.name.removeprefix(space.names[position])
            yield _write(f"{path}.data{subscript(index) or '[...]'}", values[index], tensor)


def _write(target: str, values: Any, tensor: SearchedTensor) -> str:
    if len(np.unique(values)) == 1:
        return f"{target} = {literal(np.ravel(values)[0], tensor.example.dtype)}"
    return (
        f"{target} = {_tensor(values, tensor.example.dtype)}"
        if np.size(values) <= MAX_SPELLED
        else _NOT_SPELLED
    )


def _tensor(values: Any, dtype: torch.dtype, *options: str) -> str:
    text = literal(values, dtype)
    is_implied = dtype in (torch.bool, torch.int64) or (dtype == torch.get_default_dtype() and "." in text)
    return f"torch.tensor({', '.join([text, *([] if is_implied else [f'dtype={dtype}']), *options])})"


def _wrapped(row: str) -> str:
    """Break a tensor's literal after its commas, which are all inside brackets."""
    if " = torch.tensor(" not in row:
        return row
    glued = re.sub(r"(?<!,) ", "\0", row)
    rows = textwrap.wrap(
        glued, WIDTH, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(rows).replace("\0", " ")
