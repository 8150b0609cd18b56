"""A learning rate that comes from the command line, by way of argparse."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator, Sequence

from whynan.ops.syntax import literal
from whynan.repair.context import AstRef, RewriteContext
from whynan.repair.learning_rates import optimizer_records
from whynan.repair.source import SourceFile
from whynan.repair.variables import expanded, resolve


def at_their_defaults(context: RewriteContext, rates: Sequence[AstRef]) -> tuple[Sequence[AstRef], str]:
    """Return the expressions to edit, and the command-line flag whose meaning that changes, if any.

    If every rate comes from an option that the run left at its default, the defaults are what to edit.
    """
    declared = [(rate, found) for rate in rates if (found := _declaration(context, rate))]
    if not declared:
        return rates, ""
    flags = [flag for _, (_, call) in declared for flag in _flags(call)]
    defaults = [_default(context, *found) for _, found in declared]
    names = {_destination(call) for _, (_, call) in declared}
    # A rate that is computed out of sight may follow the option or not.
    all_follow = all(
        any(isinstance(node, ast.Attribute) and node.attr in names for node in _parts(rate)) for rate in rates
    )
    if all_follow and all(defaults) and not any(map(_was_given, flags)):
        return list({ref.node: ref for ref in defaults if ref}.values()), ""
    return rates, max(flags, key=len, default="")


def _parts(rate: AstRef) -> Iterator[ast.AST]:
    return expanded(rate.file, rate.node) if isinstance(rate.node, ast.expr) else iter(())


def _declaration(context: RewriteContext, rate: AstRef) -> tuple[SourceFile, ast.Call] | None:
    """Return the one `add_argument` behind `args.lr`."""
    read = next(_parts(rate), None)
    if not isinstance(read, ast.Attribute):
        return None
    found = [
        (file, call)
        for file in _files(context, rate.file)
        for call in _calls(file, "add_argument")
        if _destination(call) == read.attr
    ]
    return found[0] if len(found) == 1 else None


def _files(context: RewriteContext, home: SourceFile) -> list[SourceFile]:
    """Return the files of the finding, and those of the user's that they import."""
    known = list(dict.fromkeys([home, *context.files]))
    names = [
        name
        for file in known
        for statement in file.imports
        for name in (getattr(statement, "module", None), *(alias.name for alias in statement.names))
    ]
    paths = [getattr(sys.modules.get(name or ""), "__file__", None) for name in ("__main__", *names)]
    return list(dict.fromkeys([*known, *filter(None, map(context.file, filter(None, paths)))]))


def _calls(file: SourceFile, name: str) -> Iterator[ast.Call]:
    for node in file.parents:
        match node:
            case ast.Call(ast.Name(called) | ast.Attribute(_, called)) if called == name:
                yield node


def _keyword(call: ast.Call, name: str) -> ast.expr | None:
    return next((keyword.value for keyword in call.keywords if keyword.arg == name), None)


def _flags(call: ast.Call) -> list[str]:
    return [flag for flag in map(literal, call.args) if isinstance(flag, str) and flag.startswith("-")]


def _destination(call: ast.Call) -> str:
    flags = sorted(_flags(call), key=lambda flag: not flag.startswith("--"))
    return literal(_keyword(call, "dest")) or "".join(flags[:1]).lstrip("-").replace("-", "_")


def _was_given(flag: str) -> bool:
    """Return whether the run was given a flag, also as `--flag=1`, `-f1` or any start of a long flag."""
    words = [word.partition("=")[0] for word in sys.argv[1:]]
    if not flag.startswith("--"):
        return any(word.startswith(flag) for word in words)
    return any(len(word) > 2 and flag.startswith(word) for word in words)


def _default(context: RewriteContext, file: SourceFile, call: ast.Call) -> AstRef | None:
    """Return the option's default if an optimizer did get that rate. A config file may override it."""
    if (default := _keyword(call, "default")) is None:
        return None
    value, function = resolve(file, default), file.scope(call)
    refs = [AstRef(file, value)]
    if isinstance(value, ast.Name) and isinstance(function, ast.FunctionDef):
        refs = _values_of_parameter(context, file, function, value.id)
    used = {record.initial_lr for record in optimizer_records(context)}
    refs = [ref for ref in refs if isinstance(rate := literal(ref.node), float | int) and rate in used]
    return refs[0] if len(refs) == 1 else None


def _values_of_parameter(
    context: RewriteContext, home: SourceFile, function: ast.FunctionDef, name: str
) -> list[AstRef]:
    """Return what the callers pass by keyword, or else the parameter's own default."""
    passed = [
        AstRef(file, resolve(file, value))
        for file in _files(context, home)
        for call in _calls(file, function.name)
        if (value := _keyword(call, name))
    ]
    own = zip(reversed(function.args.args), reversed(function.args.defaults), strict=False)
    return passed or [AstRef(home, value) for parameter, value in own if parameter.arg == name]
