"""The lines that a user can paste into a test, to call the function on a failing input."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from whynan.batches import SCALARS
from whynan.probing.bounds import is_searchable, span_of
from whynan.probing.calling import ProbedFunction
from whynan.probing.describing import block_around, literal, subscript, values_in
from whynan.probing.space import InputSpace, Point, SearchedTensor

MAX_SPELLED = 96
"""A tensor with more elements is written as a change to the example."""
WIDTH = 86
_NEEDS_THE_EXAMPLE = "# `example` stands for the inputs that you gave to probe."
_TOO_LARGE = "# The input is too large to print. Keep it with torch.save(error.inputs, ...)."


def is_spelled_out(space: InputSpace) -> bool:
    """Return whether a test would have each searched element in it."""
    return all(_is_small(space.inputs[each.argument]) for each in space.searched)


def regression_test(probed: ProbedFunction, point: Point, seed: int) -> str:
    """Return the lines. With None for each range, `probe` tries only the input that it is given."""
    space, rows, arguments = probed.space, [], []
    for position, (name, value) in enumerate(zip(space.names, space.build(point).arguments, strict=True)):
        variable, source = re.sub(r"\W+", "_", name).strip("_"), f"example[{position}]"
        if _is_small(value):
            arguments.append(variable)
            options = [] if value.is_cpu else [f'device="{value.device}"']
            options += ["requires_grad=True"] if value.requires_grad else []
            rows.append(f"{variable} = {_tensor(value.tolist(), value.dtype, *options)}")
        elif writes := list(_writes(space, position, point, variable)):
            arguments.append(variable)
            copied = f"{source}.clone()" if isinstance(value, Tensor) else f"copy.deepcopy({source})"
            rows += [f"{variable} = {copied}", *writes]
        else:
            arguments.append(repr(value) if type(value) in SCALARS else source)
    probed.call(point)
    seeding = f", seed={seed}" if seed and probed.state.has_drawn() else ""
    rows.append(
        f"whynan.probe({probed.name}, [{', '.join(arguments)}], ranges={[None] * len(arguments)}{seeding})"
    )
    comment = [_NEEDS_THE_EXAMPLE] if any("example[" in row for row in rows) else []
    return _TOO_LARGE if _TOO_LARGE in rows else "\n".join([*comment, *map(_wrapped, rows)])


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
        else _TOO_LARGE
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
