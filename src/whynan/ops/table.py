"""The op table: one `OpSpec` per op, found by any of the op's names."""

from __future__ import annotations

import functools
import re

from whynan.ops.rows import arithmetic, functions, layers, memory, reductions
from whynan.ops.spec import OpSpec

BY_NAME: dict[str, OpSpec] = {}
"""Each row, under its name, its kernels and its aliases."""


def add_row(spec: OpSpec) -> None:
    """Put a row in the table. An operator keeps the row that it had when it was first traced."""
    for name in (spec.name, *spec.kernels, *spec.aliases):
        if BY_NAME.setdefault(name, spec) is not spec:
            raise ValueError(f"{name} already has a row")


def spec_for(name: str) -> OpSpec:
    """Return the row for an aten operator or a public function, or a row with no traits if there is none."""
    return BY_NAME.get(name) or _unlisted(name)


@functools.lru_cache(maxsize=4096)
def _unlisted(name: str) -> OpSpec:
    if "backward" not in name:
        for pattern, spec in BY_NAME.items():
            if pattern.endswith("*") and name.startswith(pattern.removesuffix("*")):
                return spec
    return unknown_op(name)


def unknown_op(name: str) -> OpSpec:
    """Return a row with no traits, which reports name without the prefixes and suffixes of aten's kernels."""
    plain = re.sub(r"^_*(native_|cudnn_|mkldnn_|special_|linalg_)?|_forward$|_ex$|_interface$", "", name)
    return OpSpec(name, shown_as=plain)


for _row in (*arithmetic.ROWS, *functions.ROWS, *reductions.ROWS, *layers.ROWS, *memory.ROWS):
    add_row(_row)
