"""The lines that a user can paste into a test, to call the function on a failing input."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Callable, Iterator

import numpy as np
import torch

from whynan.batches import SCALARS
from whynan.probing.calling import ProbedFunction
from whynan.probing.describing import block_around, literal, subscript, values_in
from whynan.probing.space import Point, SearchedTensor

MAX_ELEMENTS = 96
WIDTH = 86
_NEEDS_THE_EXAMPLE = "# `example` stands for the inputs that you gave to probe."
_TOO_LARGE = "# The input is too large to print. Keep it with torch.save(error.inputs, ...)."


def regression_test(probed: ProbedFunction, point: Point, seed: int, fails: Callable[[Point], bool]) -> str:
    """Return the lines. With None for each range, `probe` tries only the input that it is given."""
    space = probed.space
    shortened = (space.snapped(np.round(point, decimals)) for decimals in (1, 2, 3))
    is_small = all(each.example.numel() <= MAX_ELEMENTS for each in space.searched)
    point = next(filter(fails, shortened), point) if is_small else point
    rows, arguments = [], []
    for position, (name, value) in enumerate(zip(space.names, space.inputs, strict=True)):
        variable, source = re.sub(r"\W+", "_", name).strip("_"), f"example[{position}]"
        searched = [each for each in space.searched if each.argument == position]
        if type(value) in SCALARS:
            arguments.append(repr(value))
            continue
        arguments.append(variable)
        if not searched:
            rows.append(f"{variable} = {source}")
        elif searched[0].example is value and value.numel() <= MAX_ELEMENTS:
            rows.append(f"{variable} = {_tensor(searched[0], values_in(searched[0], point), whole=True)}")
        else:
            is_bare = searched[0].example is value
            rows.append(
                f"{variable} = {source}.clone()" if is_bare else f"{variable} = copy.deepcopy({source})"
            )
            writes = [row for each in searched for row in _writes(probed, each, point, variable)]
            if _TOO_LARGE in writes:
                return _TOO_LARGE
            rows += writes
    probed.call(point)
    options = f"ranges={[None] * len(arguments)}" + (
        f", seed={seed}" if seed and probed.state.has_drawn() else ""
    )
    comment = [_NEEDS_THE_EXAMPLE] if any("example[" in row for row in rows) else []
    rows = [*comment, *rows, f"whynan.probe({probed.name}, [{', '.join(arguments)}], {options})"]
    return "\n".join(map(_wrapped, rows))


def _writes(probed: ProbedFunction, tensor: SearchedTensor, point: Point, variable: str) -> Iterator[str]:
    values = values_in(tensor, point)
    if (changed := np.asarray(values != values_in(tensor, probed.space.example))).any():
        index = block_around(changed)
        path = variable + tensor.name.removeprefix(probed.space.names[tensor.argument])
        block, target = values[index], f"{path}.data{subscript(index) or '[...]'}"
        if len(np.unique(block)) == 1:
            yield f"{target} = {literal(np.ravel(block)[0], tensor.example.dtype)}"
        elif np.size(block) <= MAX_ELEMENTS:
            yield f"{target} = {_tensor(tensor, block, whole=False)}"
        else:
            yield _TOO_LARGE


def _tensor(tensor: SearchedTensor, values: Point, *, whole: bool) -> str:
    example = tensor.example
    parts = [text := literal(values, example.dtype)]
    is_implied = example.dtype in (torch.bool, torch.int64) or (
        example.dtype == torch.float32 and "." in text
    )
    parts += [] if is_implied else [f"dtype={example.dtype}"]
    parts += [f'device="{example.device}"'] if whole and not example.is_cpu else []
    parts += ["requires_grad=True"] if whole and example.requires_grad else []
    return f"torch.tensor({', '.join(parts)})"


def _wrapped(row: str) -> str:
    """Break a row only after its commas, which are all inside brackets."""
    glued = re.sub(r"(?<!,) ", "\0", row)
    is_code = "torch.tensor(" in row
    rows = textwrap.wrap(
        glued, WIDTH, subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(rows).replace("\0", " ") if is_code else row
