"""Following a value through the variables of one function, by reading alone."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

from whynan.repair.source import SIMPLE_STATEMENTS, Change, SourceFile
from whynan.repair.usage import usage

MAX_REPEATED_LENGTH = 32
_PLAIN = (
    *(ast.Name, ast.Attribute, ast.Constant, ast.Subscript, ast.Slice, ast.Tuple),
    *(ast.UnaryOp, ast.BinOp, ast.Compare),
)
_EVALUATED_MAYBE = (ast.Lambda, ast.IfExp, ast.BoolOp, ast.comprehension, ast.DictComp, ast.SetComp)
_LOOPS = (ast.For, ast.While, ast.AsyncFor)


def block_of(file: SourceFile, statement: ast.stmt) -> list[ast.stmt]:
    """Return the list of statements that `statement` is directly in."""
    blocks = (value for _, value in ast.iter_fields(file.parents[statement]) if isinstance(value, list))
    return next(block for block in blocks if statement in block)


def definition(file: SourceFile, name: ast.Name) -> ast.expr | None:
    """Return the expression whose value a name certainly has here."""
    statement, scope = file.statement(name), file.scope(name)
    if not _runs_once(file, name):
        return None
    for outer in (statement, *file.ancestors(statement)):
        if outer is scope or (isinstance(outer, _LOOPS) and alters(file, outer, name.id)):
            return None
        if not isinstance(outer, ast.stmt):
            continue
        block = block_of(file, outer)
        for earlier in reversed(block[: block.index(outer)]):
            match earlier:
                case ast.Assign([ast.Name(name.id)], value):
                    return value
                case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
                    for target, value in zip(targets, values, strict=True):
                        if isinstance(target, ast.Name) and target.id == name.id:
                            return value
            if alters(file, earlier, name.id):
                return None
    return None


def resolve(file: SourceFile, node: ast.expr) -> ast.expr:
    """Return the expression behind a variable, through any chain of assignments, or else `node` itself."""
    while isinstance(node, ast.Name) and (value := definition(file, node)):
        node = value
    return node


def alters(file: SourceFile, statement: ast.AST, name: str) -> bool:
    """Return whether a statement rebinds a variable or visibly writes into it."""
    for node in ast.walk(statement):
        target = node if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del) else None
        if isinstance(node, ast.Call) and (use := usage(file, node)) and use.in_place:
            target = use.subject
        while isinstance(target, ast.Subscript | ast.Attribute):
            target = target.value
        if isinstance(target, ast.Name) and target.id == name:
            return True
    return False


def readers(file: SourceFile, value: ast.expr) -> list[ast.Name] | None:
    """Return where the variable that `value` is assigned to is read. None unless every read is certain."""
    match file.parents[value]:
        case ast.Assign([ast.Name(name)]) as assignment:
            pass
        case _:
            return None
    found = []
    for node in ast.walk(file.scope(assignment)):
        if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Load):
            source = definition(file, node)
            if source is value:
                found.append(node)
            elif source is None and file.span(node)[0] > file.span(assignment)[1]:
                return None
    return found


def expanded(file: SourceFile, node: ast.expr) -> Iterator[ast.AST]:
    """Yield the nodes of an expression and of the definitions of its variables, starting with the whole."""
    seen, waiting = set(), [resolve(file, node)]
    while waiting:
        for part in ast.walk(waiting.pop()):
            if part not in seen:
                seen.add(part)
                yield part
                if isinstance(part, ast.Name):
                    waiting.append(resolve(file, part))


def deletions(file: SourceFile, removed: list[ast.Name]) -> list[Change]:
    """Return changes that delete the assignments which only the `removed` uses of variables read."""
    changes = []
    for value in {definition(file, name): None for name in removed}:
        match file.parents[value] if value else None:
            case ast.Assign([ast.Name(name)]) as statement:
                # A function further up may read the variable too, and at the top level so may an importer.
                scope = file.scope(statement)
                uses = [n for n in ast.walk(scope) if isinstance(n, ast.Name) and n.id == name]
                reads = [
                    n for n in uses if isinstance(n.ctx, ast.Load) and definition(file, n) in (value, None)
                ]
                block = block_of(file, statement)
                if file.parents[statement] is not file.tree and all(read in removed for read in reads):
                    changes += file.delete(statement, block[block.index(statement) + 1])
    return changes


def calls_nothing(node: ast.expr) -> bool:
    """Return whether an expression calls nothing, so that evaluating it again gives the same value."""
    return all(isinstance(part, _PLAIN) for part in ast.walk(node) if isinstance(part, ast.expr))


class Hoister:
    """Lets an edit use an expression twice, or later on, by assigning it to a new variable if need be."""

    def __init__(self, file: SourceFile) -> None:
        self._file = file
        self._names: dict[ast.expr, str] = {}

    def text(self, node: ast.expr, hint: str, at: ast.AST | None = None) -> str | None:
        """Return source with the value of `node`, for use at `at` or else in its own statement.

        A short expression without calls is repeated. Any other gets a new variable named after `hint`.
        """
        text = self._file.text_of(node)
        operations = sum(isinstance(part, ast.BinOp) for part in ast.walk(node))
        if (
            calls_nothing(node)
            and len(text) <= MAX_REPEATED_LENGTH
            and operations <= 1
            and self.holds(node, at or node)
        ):
            return text
        return self.name(node, hint)

    def name(self, node: ast.expr, hint: str) -> str | None:
        """Return a new variable for `node`, or None if it cannot be evaluated ahead of its statement."""
        file = self._file
        if not isinstance(file.statement(node), SIMPLE_STATEMENTS) or not _runs_once(file, node):
            return None
        if node not in self._names:
            taken = file.names.keys() | set(self._names.values())
            self._names[node] = next(name for name in _numbered(hint) if name not in taken)
        return self._names[node]

    def assignments(self) -> list[Change]:
        """Return the new statements. Each named expression must also be replaced where it stood."""
        file, changes = self._file, []
        for node, name in self._names.items():
            text = file.text_of(node)
            value = f"({text})" if "\n" in text else text
            changes.append(file.insert_before(file.statement(node), f"{name} = {value}"))
        return changes

    def completed(self, changes: list[Change]) -> list[Change]:
        """Return `changes` plus the new assignments, with each variable put where its expression was."""
        file = self._file
        left = [
            file.replace_expression(node, name)
            for node, name in self._names.items()
            if not any(c.start <= file.span(node)[0] and file.span(node)[1] <= c.end for c in changes)
        ]
        return [*self.assignments(), *left, *changes]

    def holds(self, node: ast.expr, at: ast.AST) -> bool:
        """Return whether the variables in `node` still have the same values at `at`."""
        file = self._file
        first, last = file.statement(node), file.statement(at)
        if first is last:
            return True
        block = block_of(file, first)
        holder = next((outer for outer in (last, *file.ancestors(last)) if outer in block), None)
        if not isinstance(holder, ast.stmt):
            return False
        between = block[block.index(first) : block.index(holder)]
        if holder is not last:  # `at` is inside a compound statement, any part of which may run before it
            between.append(holder)
        names = {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}
        return not any(alters(file, statement, name) for statement in between for name in names)


def _runs_once(file: SourceFile, node: ast.expr) -> bool:
    """Return whether an expression is evaluated once whenever its statement is, in the same scope."""
    inside = itertools.takewhile(lambda outer: not isinstance(outer, ast.stmt), file.ancestors(node))
    return not any(isinstance(outer, (*_EVALUATED_MAYBE, ast.ListComp, ast.GeneratorExp)) for outer in inside)


def _numbered(hint: str) -> Iterator[str]:
    yield hint
    yield from (f"{hint}_{number}" for number in itertools.count(2))
