"""`whynan.ops.syntax` applied to a `SourceFile`, with the imports that each node can see."""

from __future__ import annotations

import ast

from whynan.ops.syntax import USUAL_IMPORTS, Imports, OpSyntax, full_name, imports_of, parse_op
from whynan.repair.source import SourceFile


def usage(file: SourceFile, node: ast.AST | None) -> OpSyntax | None:
    """Return the syntax of the op at `node`, or None for a name, another library's function and the like."""
    return parse_op(node, _imports(file, node) if isinstance(node, ast.Call) else {})


def imported(file: SourceFile, node: ast.AST) -> str | None:
    """Return the full name of `F.softmax` and the like, if it starts with something imported."""
    return full_name(node, _imports(file, node)) if isinstance(node, ast.Name | ast.Attribute) else None


def module_spelling(file: SourceFile, node: ast.AST, module: str) -> str | None:
    """Return the shortest way to write a module with the imports that `node` can see."""
    spellings = [
        name + module.removeprefix(path)
        for name, path in _imports(file, node).items()
        if f"{module}.".startswith(f"{path}.")
    ]
    return min(spellings, key=len, default=None)


def calls_named(file: SourceFile, *names: str, within: ast.AST | None = None) -> list[ast.Call]:
    """Return the calls of these functions, methods or classes of torch, in source order."""
    calls = [node for node in ast.walk(within or file.tree) if isinstance(node, ast.Call)]
    return sorted((c for c in calls if (use := usage(file, c)) and use.name in names), key=file.span)


def _imports(file: SourceFile, node: ast.AST) -> Imports:
    if not file.imports:
        return {name: path for name, path in USUAL_IMPORTS.items() if name in file.names}
    visible = set(file.ancestors(node))
    return imports_of(statement for statement, scope in file.imports.items() if scope in visible)
