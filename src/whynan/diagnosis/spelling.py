"""How the user spelled the expression at a site."""

from __future__ import annotations

import ast
import functools
import linecache
import re
from typing import NamedTuple

from whynan.graph.sites import Site, library_of, place_of
from whynan.results.finding import Place

_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
    ast.Mod: "remainder",
    ast.FloorDiv: "floor_divide",
}
_USUAL_MODULES = ("torch", "F", "nn", "functional")


class Spelling(NamedTuple):
    name: str = ""
    """The function, method or operator, without a trailing underscore; "" for other syntax."""
    operands: tuple[str | None, ...] = ()
    """The text of the receiver and the positional arguments; None for one that is out of sight."""
    is_operator: bool = False


def spelled_call(site: Site) -> Spelling:
    """The innermost expression that is not torch's own: the library's if there is one, else the user's."""
    place = library_of(site) or place_of(site)
    return Spelling() if place is None or place.column is None else _parse(place)


@functools.lru_cache(maxsize=256)
def _parse(place: Place) -> Spelling:
    rows = place.source.split("\n")
    rows[-1] = rows[-1][: place.end_column]
    before, rows[0] = rows[0][: place.column], rows[0][place.column :]
    text = "\n".join(rows)
    for code in (f"({text}\n)", text):
        try:
            (statement,) = ast.parse(code).body
        except (SyntaxError, ValueError):
            continue
        node = statement.value if isinstance(statement, ast.Expr) else statement
        return _spelling(node, code, place.file, continues_chain=before.rstrip().endswith("."))
    return Spelling()


def _spelling(node: ast.AST, code: str, file: str, continues_chain: bool) -> Spelling:
    def text(part: ast.AST) -> str | None:
        return (
            None
            if isinstance(part, ast.Starred)
            else " ".join((ast.get_source_segment(code, part) or "").split())
        )

    if isinstance(node, ast.BinOp | ast.AugAssign) and type(node.op) in _OPERATORS:
        sides = (node.left, node.right) if isinstance(node, ast.BinOp) else (node.target, node.value)
        return Spelling(_OPERATORS[type(node.op)], tuple(map(text, sides)), is_operator=True)
    if not isinstance(node, ast.Call):
        return Spelling()
    arguments = tuple(map(text, node.args))
    if None in arguments:
        arguments = ()
    if isinstance(node.func, ast.Name):
        return Spelling(node.func.id.removesuffix("_"), (None, *arguments) if continues_chain else arguments)
    if isinstance(node.func, ast.Attribute):
        receiver = () if _is_module(text(node.func.value) or "", file) else (text(node.func.value),)
        return Spelling(node.func.attr.removesuffix("_"), (*receiver, *arguments))
    return Spelling()


def _is_module(text: str, file: str) -> bool:
    if not re.fullmatch(r"[\w.]+", text):
        return False
    root = text.partition(".")[0]
    imported = re.compile(rf"\s*(from \S+ )?import .*\b{root}\b")
    return root in _USUAL_MODULES or any(map(imported.match, linecache.getlines(file)))
