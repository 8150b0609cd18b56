"""Where a program sets its learning rate: in an optimizer, a schedule, or an update written by hand."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from whynan.ops.syntax import is_explicit, literal
from whynan.repair.context import AstRef, RewriteContext
from whynan.repair.source import SourceFile
from whynan.repair.usage import calls_named, imported, usage
from whynan.repair.variables import expanded, resolve
from whynan.results.history import OptimizerRecord

OWN_RATES = {"OneCycleLR": ("max_lr",), "CyclicLR": ("base_lr", "max_lr")}
"""The schedulers that ignore the optimizer's rate, and their arguments after it."""


def of_optimizer(made: AstRef) -> list[AstRef]:
    """Return the `lr` of an optimizer's constructor and those of its parameter groups."""
    file, use = made.file, made.usage
    if use is None or (parameters := use.argument(0, "params")) is None:
        return []
    rates = [use.argument(1, "lr")]
    for part in expanded(file, parameters):
        if isinstance(part, ast.Dict):
            rates += [
                value for key, value in zip(part.keys, part.values, strict=True) if literal(key) == "lr"
            ]
        elif isinstance(part, ast.keyword) and part.arg == "lr":
            rates.append(part.value)
    return [AstRef(file, rate) for rate in rates if rate is not None]


def of_configuration(file: SourceFile, rate: float | None) -> list[AstRef]:
    """Return each `lr=` or `learning_rate=` whose value is `rate`, for an optimizer that a library makes."""
    keywords = (node for node in ast.walk(file.tree) if isinstance(node, ast.keyword))
    given = (each.value for each in keywords if each.arg in ("lr", "learning_rate"))
    return [AstRef(file, value) for value in given if rate and literal(resolve(file, value)) == rate]


def of_schedules(file: SourceFile) -> Iterator[AstRef]:
    """Yield the rates that a schedule puts in place of the optimizer's. One that only scales it has none."""
    for call in calls_named(file, *OWN_RATES):
        if use := usage(file, call):
            for position, name in enumerate(OWN_RATES[use.name], 1):
                if (rate := use.argument(position, name)) is not None:
                    yield AstRef(file, rate)
    for node in ast.walk(file.tree):
        match node:
            case ast.Assign([ast.Subscript(_, ast.Constant("lr"))], value) if _sets_a_group(file, node):
                if not any(literal(part) in ("lr", "initial_lr") for part in expanded(file, value)):
                    yield AstRef(file, value)


def _sets_a_group(file: SourceFile, assignment: ast.Assign) -> bool:
    loops = [outer.iter for outer in file.ancestors(assignment) if isinstance(outer, ast.For)]
    return any("param_groups" in file.text_of(node) for node in (assignment.targets[0], *loops))


def updates_by_hand(file: SourceFile) -> Iterator[tuple[ast.expr, ast.Attribute]]:
    """Yield the rate and the gradient of each `w -= rate * w.grad` or `w.add_(w.grad, alpha=-rate)`."""
    for node in ast.walk(file.tree):
        use = usage(file, node)
        if use is None or use.name not in ("add", "sub") or len(use.operands) != 2:
            continue
        weight, change = use.operands
        product = usage(file, change)
        factors = (
            product.operands if product and product.name == "mul" else (change, use.keywords.get("alpha"))
        )
        if len(factors) != 2:
            continue
        for rate, factor in (factors, factors[::-1]):
            match _without_data(factor):
                case ast.Attribute(owner, "grad") as gradient if rate is not None:
                    if ast.unparse(owner) == ast.unparse(_without_data(weight) or weight):
                        yield rate, gradient


def _without_data(node: ast.expr | None) -> ast.expr | None:
    return node.value if isinstance(node, ast.Attribute) and node.attr == "data" else node


def optimizer_records(context: RewriteContext) -> tuple[OptimizerRecord, ...]:
    """Return what the history knows of each optimizer."""
    return context.history.optimizers if context.history else ()


def optimizer_constructors(context: RewriteContext) -> list[AstRef]:
    """Return the calls that made the optimizers: as recorded, or else the only one in the user's files."""
    refs = [ref for record in optimizer_records(context) if (ref := context.locate(record.created))]
    if not refs:
        refs = [
            AstRef(file, node)
            for file in context.files
            for node in ast.walk(file.tree)
            if isinstance(node, ast.Call)
            and (imported(file, node.func) or "").rpartition(".")[0] == "torch.optim"
        ]
        refs = refs if len(refs) == 1 else []
    unique = {ref.node: ref for ref in refs if isinstance(ref.node, ast.Call) and is_explicit(ref.node)}
    return list(unique.values())
