"""Finding a formula in the user's syntax, in any spelling of its ops and through variables."""

from __future__ import annotations

import ast
import copy
import functools
from dataclasses import dataclass, field

from whynan.ops.syntax import OpSyntax, literal
from whynan.repair import templates
from whynan.repair.source import SourceFile
from whynan.repair.usage import usage
from whynan.repair.variables import Hoister, calls_nothing, definition, resolve


@dataclass
class Match:
    """Where the parts of a template were found in the user's source."""

    root: ast.expr
    operands: dict[str, ast.expr] = field(default_factory=dict)
    options: dict[str, ast.expr] = field(default_factory=dict)
    """`dim` and `keepdim`, as written."""
    ops: list[tuple[ast.expr, OpSyntax]] = field(default_factory=list)
    variables: list[ast.Name] = field(default_factory=list)
    """The uses of variables that stand for parts of the formula."""
    selections: list[tuple[ast.expr, ast.expr]] = field(default_factory=list)
    """Each indexing or reshaping just inside an outermost log, with its own operand. Outermost first."""


def match_template(file: SourceFile, node: ast.expr, template: str) -> Match | None:
    """Return how the expression at `node` fits a template, or None if it does not.

    In a template such as "{x}.exp().sum({over}).log()", `{over}` stands for `dim` and `keepdim`.
    """
    found = Match(node)
    return found if _match(file, node, *_pattern(template), found) else None


def outermost_op(template: str) -> str:
    """Return the name of the op that a template applies last."""
    use = usage(*_pattern(template))
    assert use is not None
    return use.name


@functools.cache
def _pattern(template: str) -> tuple[SourceFile, ast.expr]:
    text = template.format_map({name: name for name in templates.placeholders(template)})
    tree = ast.parse(text)
    assert isinstance(tree.body[0], ast.Expr)
    return SourceFile("", text, tree), tree.body[0].value


def _match(file: SourceFile, node: ast.expr, patterns: SourceFile, pattern: ast.expr, match: Match) -> bool:
    """Return whether `node` fits `pattern`, a node of the template, and note its parts in `match`.

    A name in the pattern stands for any expression, but for the same one each time it occurs. An op fits any
    spelling of that op, even one that is reached through variables.
    """
    if isinstance(pattern, ast.Constant):
        return bool(literal(node) == pattern.value)
    if isinstance(pattern, ast.Name):
        bound = match.operands.setdefault(pattern.id, node)
        return bound is node or (calls_nothing(node) and _same_value(file, bound, node))
    wanted, value = usage(patterns, pattern), _resolve_noting_variables(file, node, match)
    found = usage(file, value)
    if wanted is None or found is None or found.in_place or found.name != wanted.name:
        return False
    operands = _take_options(wanted, found, match)
    if operands is None:
        return False
    match.ops.append((value, found))
    if found.name == "log" and value is match.root:
        operands[0] = _past_selections(file, operands[0], match)
    for order in (operands, operands[::-1]) if found.spec.commutative else (operands,):
        attempt = Match(match.root, **{k: copy.copy(v) for k, v in vars(match).items() if k != "root"})
        if all(_match(file, a, patterns, b, attempt) for a, b in zip(order, wanted.operands, strict=False)):
            vars(match).update(vars(attempt))
            return True
    return False


def _same_value(file: SourceFile, one: ast.expr, other: ast.expr) -> bool:
    if ast.dump(one) != ast.dump(other):
        return False
    first, last = sorted((one, other), key=file.span)
    return Hoister(file).holds(first, last)


def _resolve_noting_variables(file: SourceFile, node: ast.expr, match: Match) -> ast.expr:
    while isinstance(node, ast.Name) and (value := definition(file, node)):
        match.variables.append(node)
        node = value
    return node


def _past_selections(file: SourceFile, node: ast.expr, match: Match) -> ast.expr:
    """Return what `node` indexes or reshapes, which a log can be applied to first. Note each such op."""
    while True:
        value = resolve(file, node)
        use = usage(file, value)
        selects = use is not None and use.spec.picks and not use.in_place
        inner = value.value if isinstance(value, ast.Subscript) else use.subject if use and selects else None
        if inner is None:
            return node
        match.selections.append((_resolve_noting_variables(file, node, match), inner))
        node = inner


def _take_options(wanted: OpSyntax, found: OpSyntax, match: Match) -> list[ast.expr] | None:
    """Note the `dim` and `keepdim` of `found` and return its operands, or None if they do not fit."""
    last = wanted.operands[-1]
    if not (isinstance(last, ast.Name) and last.id in ("dim", "over")):
        return (
            list(found.operands)
            if len(found.operands) == len(wanted.operands) and not found.keywords
            else None
        )
    options = {**dict(zip(("dim", "keepdim"), found.operands[1:], strict=False)), **found.keywords}
    if (
        not found.operands
        or set(options) - {"dim", "keepdim"}
        or (last.id == "over" and "dim" not in options)
    ):
        return None
    if "dim" in options and ast.dump(match.options.get("dim", options["dim"])) != ast.dump(options["dim"]):
        return None  # A template has one dimension for all its ops.
    match.options.update(options)
    return [found.operands[0]]
