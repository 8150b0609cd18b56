"""Templates such as "{x}.clamp(min=1e-12)". One text is both written into the source and run in the trial."""

from __future__ import annotations

import ast
import math
import string
from collections.abc import Mapping
from typing import Any

import torch

from whynan.ops.syntax import FUNCTIONAL
from whynan.repair.source import SourceFile, same_meaning
from whynan.repair.usage import module_spelling

MODULES = {"torch": "torch", "F": FUNCTIONAL, "math": "math"}


def placeholders(template: str) -> list[str]:
    """Return the names in a template's braces, in order and with repeats."""
    return [name for _, name, _, _ in string.Formatter().parse(template) if name]


def fill(template: str, file: SourceFile, at: ast.AST, parts: Mapping[str, str]) -> str | None:
    """Return a template as source, or None if it needs a module that the file has not imported.

    Each part gets parentheses unless the expression parses the same without them.
    """
    texts = dict(parts)
    for name in placeholders(template):
        if name in MODULES:
            if (spelling := module_spelling(file, at, MODULES[name])) is None:
                return None
            texts[name] = spelling
    pieces = [
        (text, texts[name] if name else None) for text, name, _, _ in string.Formatter().parse(template)
    ]

    def render(bare: set[int]) -> str:
        return "".join(
            text + ("" if part is None else part if index in bare else f"({part})")
            for index, (text, part) in enumerate(pieces)
        )

    bare: set[int] = set()
    for index in range(len(pieces)):
        if same_meaning(f"({render(bare | {index})})", f"({render(set())})"):
            bare.add(index)
    return render(bare)


def evaluate(template: str, **values: Any) -> Any:
    """Run a template on values. It is whynan's own text: nothing that the user wrote is evaluated."""
    code = template.format_map({name: name for name in placeholders(template)})
    return eval(
        code, {"__builtins__": {"max": max}, "torch": torch, "F": torch.nn.functional, "math": math, **values}
    )


def number_text(value: float) -> str:
    """Return a number as people write it: 1e-6, 0.005, -1e9."""
    mantissa, _, exponent = f"{value:.6g}".partition("e")
    if value and not 1e-3 <= abs(value) < 1e4:
        mantissa, _, exponent = f"{value:.5e}".partition("e")
        mantissa = mantissa.rstrip("0").rstrip(".")
    return f"{mantissa}e{int(exponent)}" if exponent else mantissa
