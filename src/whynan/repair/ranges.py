"""Following a value that needs a wider type through the user's function, to where it fits its own again."""

from __future__ import annotations

import ast

from whynan.repair.source import SourceFile
from whynan.repair.usage import usage
from whynan.repair.variables import readers


def narrowings(file: SourceFile, start: ast.expr) -> list[ast.expr] | None:
    """Return the expressions that bring the value of `start` back into range: a log, a quotient by it.

    Return None unless every use of the value reaches one, inside its function and through plain arithmetic.
    """
    ends: set[ast.expr] = set()
    waiting, seen = [start], set()
    while waiting:
        # Inner and earlier expressions first, so that a quotient's denominator is seen before the quotient.
        node = min(waiting, key=lambda each: (file.span(each)[1], -file.span(each)[0]))
        waiting.remove(node)
        if node in seen or node in ends:
            continue
        seen.add(node)
        parent = file.parents[node]
        if isinstance(parent, ast.Attribute):
            if parent.attr in ("shape", "device", "size"):
                continue
            parent = file.parents[parent]
        use = usage(file, parent)
        if isinstance(parent, ast.Assign):
            if not (following := readers(file, node)):
                return None
            waiting += following
        elif isinstance(parent, ast.Subscript) and node is parent.value and isinstance(parent.ctx, ast.Load):
            waiting.append(parent)
        elif use is None or use.in_place or node not in use.operands or not isinstance(parent, ast.expr):
            return None
        elif use.spec.restores_range or (use.spec.divides and use.spec.keeps_range and node is use.critical):
            ends.add(parent)
        elif use.spec.keeps_range:
            waiting.append(parent)
        else:
            return None
    return sorted((end for end in ends if not ends.intersection(file.ancestors(end))), key=file.span)
