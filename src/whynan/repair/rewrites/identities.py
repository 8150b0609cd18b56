"""Formulas that have a stable form: log(softmax(x)) is log_softmax(x)."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from whynan.graph.graph import Graph
from whynan.ops.syntax import literal
from whynan.repair import patterns, templates
from whynan.repair.context import Candidate, RewriteContext
from whynan.repair.identity_table import COMPLEMENTS, IDENTITIES, Identity
from whynan.repair.patterns import Match
from whynan.repair.source import Change, SourceFile
from whynan.repair.trial import TrialResult
from whynan.repair.usage import usage
from whynan.repair.variables import Hoister, calls_nothing, deletions, expanded, readers, resolve

OUTERMOST = {patterns.outermost_op(identity.unstable) for identity in IDENTITIES}

Found = tuple[Identity, Match]


def stable_form(context: RewriteContext) -> Iterator[Candidate]:
    """Yield the stable form of each formula in `IDENTITIES` that the failing op is part of."""
    if context.origin is None or context.graph.forward is None or context.finding.cause == "divergence":
        return
    file, origin = context.origin.file, context.origin.node
    formulas = _formulas(file, origin)
    done: set[ast.AST] = set()
    for identity, match in formulas:
        if match.root in done or not any(node is origin for node, _ in match.ops):
            continue
        result = _try(context, identity, match, match)
        # Other formulas on the very same operand get their stable form too, as log(1 - p) does beside
        # log(p). It changes no mathematics, and they may share a variable that holds the bad value.
        inside = {node for _, each in formulas for node, _ in each.ops[1:]}
        firsts = {m.root: (i, m) for i, m in reversed(formulas) if m.root is not match.root}
        others = [(i, m) for i, m in reversed(firsts.values()) if m.operands == match.operands]
        others = [(i, m) for i, m in others if m.root not in inside and match.root not in inside]
        group = [(identity, match), *((i, m) for i, m in others if result and _try(context, i, m, match))]
        if result and _leaves_no_reader(file, origin, group) and (changes := _stable_changes(file, group)):
            done.add(match.root)
            reason = "with a margin" if identity.domain else "which never forms the value that fails"
            yield Candidate(f"Use {identity.name}, {reason}.", changes, result, identity.caveat)


def exact_complement(context: RewriteContext) -> Iterator[Candidate]:
    """Yield `expm1` or the like for a "1 - p" that rounded to 0 before the failing op read it."""
    forward = context.graph.forward
    for recorded in (
        reversed(context.lineage[:-1]) if context.has_mechanism("cancellation", "saturation") else ()
    ):
        ref = context.locate_call(recorded) if recorded.spec.label == "sub" else None
        if ref is None or forward is None or not isinstance(ref.node, ast.expr):
            continue
        for identity in COMPLEMENTS:
            match = patterns.match_template(ref.file, ref.node, identity.unstable)
            if match is None or (found := _recorded_operands(context, match)) is None:
                continue
            before, after = (
                functools.partial(_through, Graph.between([recorded], forward), template)
                for template in (identity.unstable, identity.stable)
            )
            result = context.trial.compare(before, after, [found[0]["x"]], in_float64=True)
            if result and (changes := _stable_changes(ref.file, [(identity, match)])):
                yield Candidate(f"Use {identity.name}, which does not round to 0.", changes, result)


def _through(graph: Graph, template: str, x: Tensor) -> Tensor:
    return graph.result_given(templates.evaluate(template, x=x))


def _formulas(file: SourceFile, origin: ast.AST) -> list[Found]:
    """Return the expressions in the origin's function that have a stable form, the longest first."""
    scope, found = file.scope(origin), []
    for node in ast.walk(scope):
        if isinstance(node, ast.Call | ast.BinOp) and (use := usage(file, node)) and use.name in OUTERMOST:
            matches = ((each, patterns.match_template(file, node, each.unstable)) for each in IDENTITIES)
            found += [(each, match) for each, match in matches if match and file.scope(node) is scope]
    return sorted(found, key=lambda each: -len(each[1].ops))


def _recorded_operands(context: RewriteContext, match: Match) -> tuple[dict[str, Any], Any] | None:
    """Return the values of a match's operands and of its `dim`, from the calls that read them."""
    values = {name: value for name, node in match.operands.items() if (value := literal(node)) is not None}
    dim = literal(match.options.get("dim"))
    for node, use in match.ops:
        if reader := context.recorded_at(node, use):
            dim = reader.get("dim") if dim is None else dim
            computed = [each for each in use.operands if literal(each) is None]
            read = [each for each in reader.call.args if isinstance(each, Tensor)]
            # A variable may hold a Python number, and then only the first tensor is certain.
            pairs = zip(computed, read if len(read) >= len(computed) else read[:1], strict=False)
            given = dict(pairs) if len(read) >= len(computed) or not use.spec.commutative else {}
            values |= {name: given[operand] for name, operand in match.operands.items() if operand in given}
    return (values, dim) if len(values) == len(match.operands) else None


def _try(context: RewriteContext, identity: Identity, match: Match, failing: Match) -> TrialResult | None:
    """Try a match on the operands that were recorded for the `failing` match, which may be the same."""
    if (recorded := _recorded_operands(context, failing)) is None:
        return None
    values, dim = recorded
    dim = dim if match is failing else literal(match.options.get("dim"))
    keepdim = literal(match.options["keepdim"]) if "keepdim" in match.options else False
    near = None
    if not _suits(identity, values):
        return None
    if identity.domain:
        x, (low, high) = values["x"], identity.domain
        if x.min() < low - 1e-6 or x.max() > high + 1e-6:
            return None
        near = (x < low + 1e-6) | (x > high - 1e-6)

    def formula(template: str) -> Any:
        template = template.replace("{over}", "{dim}, {keepdim}")
        return lambda *tensors: templates.evaluate(
            template, **dict(zip(values, tensors, strict=True)), dim=dim, keepdim=keepdim
        )

    if match is failing and "dim" not in match.options and dim is not None:  # a Softmax module knows its own
        match.options["dim"] = ast.Constant(dim)
    before, after = formula(identity.unstable), formula(identity.stable)
    operands = list(values.values())
    return context.trial.compare(
        before, after, operands, may_move=near, in_float64=True, must_fail=match is failing
    )


def _suits(identity: Identity, values: dict[str, Any]) -> bool:
    """Return whether the operands are what the identity takes them for."""
    mask, weights, x = values.get("m"), values.get("w"), values["x"]
    if mask is not None and not (isinstance(mask, Tensor) and ((mask == 0) | (mask == 1)).all()):
        return False
    if weights is not None and not (isinstance(weights, Tensor) and (weights > 0).all()):
        return False
    # A symmetric matrix is a covariance, and a negative determinant there is a real error.
    return not (identity.needs_asymmetry and x.shape[-1] > 1 and torch.allclose(x, x.mT))


def _leaves_no_reader(file: SourceFile, origin: ast.AST, group: list[Found]) -> bool:
    """Return whether nothing else reads the bad value, where it has a variable of its own."""
    replaced = [variable for _, match in group for variable in match.variables]
    for variable in group[0][1].variables:
        if origin in expanded(file, variable):
            others = readers(file, resolve(file, variable))
            if not others or any(reader not in replaced for reader in others):
                return False
    return True


def _stable_changes(file: SourceFile, group: list[Found]) -> list[Change] | None:
    hoister, changes = Hoister(file), []
    for identity, match in group:
        if (text := _stable_text(file, identity, match, hoister)) is None:
            return None
        changes.append(file.replace_expression(match.root, text))
    unused = deletions(file, [variable for _, match in group for variable in match.variables])
    return hoister.completed([*changes, *unused])


def _stable_text(file: SourceFile, identity: Identity, match: Match, hoister: Hoister) -> str | None:
    stable, parts = identity.stable, {}
    for name, node in match.operands.items():
        once = templates.placeholders(stable).count(name) == 1
        stays = once and match.root in file.ancestors(node)
        hint = "logits" if identity.name.endswith(("sigmoid", "softmax", "sumexp")) else "operand"
        hint = {"m": "mask", "w": "weights"}.get(name, hint)
        if (text := file.text_of(node) if stays else hoister.text(node, hint, match.root)) is None:
            return None
        if once and f"(-{{{name}}})" in stable and text.startswith("-") and _is_negation(node):
            stable, text = stable.replace(f"(-{{{name}}})", f"({{{name}}})"), text[1:]
        parts[name] = text
    options = {name: f"{name}={ast.unparse(node)}" for name, node in match.options.items()}
    stable = stable.replace("{over}", ", ".join(options.values())).replace("{dim}", options.get("dim", ""))
    text = templates.fill(stable, file, match.root, parts)
    for selection, inner in reversed(match.selections):
        if text is None or not _may_move(file, selection, inner, match.root, hoister):
            return None
        text = file.text_with(selection, [file.replace_expression(inner, text)])
    return text


def _is_negation(node: ast.expr) -> bool:
    """Return whether an expression's leading minus applies to all of it."""
    while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult | ast.Div):
        node = node.left
    return isinstance(node, ast.UnaryOp)


def _may_move(file: SourceFile, selection: ast.expr, inner: ast.expr, to: ast.expr, hoister: Hoister) -> bool:
    """Return whether a selection picks the same elements where the formula ends."""
    if to in file.ancestors(selection):
        return True
    parts = []
    if isinstance(selection, ast.Subscript):
        parts = [selection.slice]
    elif use := usage(file, selection):
        parts = [*use.operands, *use.keywords.values()]
    return all(calls_nothing(part) and hoister.holds(part, to) for part in parts if part is not inner)
