"""Formulas that have a stable form: log(softmax(x)) is log_softmax(x)."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from whynan.ops.syntax import literal
from whynan.repair import patterns, templates
from whynan.repair.context import Candidate, RewriteContext
from whynan.repair.patterns import Match
from whynan.repair.source import Change, SourceFile
from whynan.repair.trial import TrialResult
from whynan.repair.usage import usage
from whynan.repair.variables import Hoister, calls_nothing, deletions, expanded, readers, resolve


@dataclass(frozen=True)
class Identity:
    """Two templates for the same function, of which the second does not overflow or underflow."""

    name: str
    unstable: str
    stable: str
    caveat: str = ""
    domain: tuple[float, float] | None = None
    """For a form that clamps: where `x` must lie, or the clamp would hide an error."""


SIGN_IS_LOST = "It takes |det|, as a change of variables does; a covariance should not need that."
KEPT_INSIDE = "Within 1e-6 of either end, the operand now passes back no gradient."
IDENTITIES = (
    Identity("log_softmax", "{x}.softmax({dim}).log()", "{x}.log_softmax({dim})"),
    Identity("log_softmax", "({x}.exp() / {x}.exp().sum({over})).log()", "{x}.log_softmax({dim})"),
    Identity("logsumexp", "({y}.exp() / {x}.exp().sum({over})).log()", "{y} - {x}.logsumexp({over})"),
    Identity("logsumexp", "({y}.exp() / {x}.exp().sum()).log()", "{y} - {x}.flatten().logsumexp(0)"),
    Identity(
        "logsumexp",
        "({y}.exp() / ({y}.exp() + {x}.exp().sum({over}))).log()",
        "{F}.logsigmoid({y} - {x}.logsumexp({over}))",
    ),
    Identity("logsigmoid", "({x}.exp() / ({x}.exp() + {y}.exp())).log()", "{F}.logsigmoid({x} - {y})"),
    Identity("softmax", "{x}.exp() / {x}.exp().sum({over})", "{x}.softmax({dim})"),
    Identity("softmax", "{x}.exp() / {x}.exp().sum()", "{x}.flatten().softmax(0).view_as({x})"),
    Identity("logsigmoid", "{x}.sigmoid().log()", "{F}.logsigmoid({x})"),
    Identity("logsigmoid", "(1 - {x}.sigmoid()).log()", "{F}.logsigmoid(-{x})"),
    Identity("logsigmoid", "(-{x}.sigmoid()).log1p()", "{F}.logsigmoid(-{x})"),
    Identity("logsigmoid", "(1 / (1 + {x}.exp())).log()", "{F}.logsigmoid(-{x})"),
    Identity("logsigmoid", "(1 - 1 / (1 + {x}.exp())).log()", "{F}.logsigmoid({x})"),
    Identity("softplus", "(1 + {x}.exp()).log()", "{F}.softplus({x})"),
    Identity("softplus", "{x}.exp().log1p()", "{F}.softplus({x})"),
    Identity("sigmoid", "1 / (1 + {x}.exp())", "{torch}.sigmoid(-{x})"),
    Identity("sigmoid", "{x}.exp() / (1 + {x}.exp())", "{x}.sigmoid()"),
    Identity("sigmoid", "{x}.exp() / ({x}.exp() + {y}.exp())", "{torch}.sigmoid({x} - {y})"),
    Identity("sigmoid", "{y} / (1 + {x}.exp())", "{y} * {torch}.sigmoid(-{x})"),
    Identity("tanh", "({x}.exp() - (-{x}).exp()) / ({x}.exp() + (-{x}).exp())", "{x}.tanh()"),
    Identity("tanh", "({x}.exp() - 1) / ({x}.exp() + 1)", "{torch}.tanh({x} / 2)"),
    Identity("tanh", "(1 - {x}.exp()) / (1 + {x}.exp())", "{torch}.tanh(-{x} / 2)"),
    Identity("logsumexp", "{x}.exp().sum({over}).log()", "{x}.logsumexp({over})"),
    Identity("logsumexp", "{x}.exp().sum().log()", "{x}.flatten().logsumexp(0)"),
    Identity("logsumexp", "{x}.exp().mean().log()", "{x}.flatten().logsumexp(0) - {math}.log({x}.numel())"),
    Identity("logcumsumexp", "{x}.exp().cumsum({dim}).log()", "{x}.logcumsumexp({dim})"),
    Identity("logaddexp", "({x}.exp() + {y}.exp()).log()", "{torch}.logaddexp({x}, {y})"),
    Identity("the exponent itself", "{x}.exp().log()", "{x}"),
    Identity("expm1", "({x}.exp() - 1).log()", "{x} + (-(-{x}).expm1()).log()"),
    Identity("expm1", "(1 - {x}.exp()).log()", "(-{x}.expm1()).log()"),
    Identity("softplus", "{x}.cosh().log()", "{x} + {F}.softplus(-2 * {x}) - 0.69314718056"),
    Identity("softplus", "(1 - {x}.tanh() ** 2).log()", "2 * (0.69314718056 - {x} - {F}.softplus(-2 * {x}))"),
    Identity("a sum of logarithms", "{x}.prod({over}).log()", "{x}.log().sum({over})"),
    Identity("a sum of logarithms", "{x}.prod().log()", "{x}.log().sum()"),
    Identity("logit", "({x} / (1 - {x})).log()", "{x}.logit(eps=1e-6)", KEPT_INSIDE, (0, 1)),
    Identity(
        "atanh",
        "((1 + {x}) / (1 - {x})).log()",
        "2 * {x}.clamp(-1 + 1e-6, 1 - 1e-6).atanh()",
        KEPT_INSIDE,
        (-1, 1),
    ),
    Identity("slogdet", "{x}.logdet()", "{x}.slogdet().logabsdet", SIGN_IS_LOST),
    Identity("slogdet", "{x}.det().log()", "{x}.slogdet().logabsdet", SIGN_IS_LOST),
    Identity("slogdet", "{x}.det().abs().log()", "{x}.slogdet().logabsdet"),
)
OUTERMOST = {patterns.outermost_op(identity.unstable) for identity in IDENTITIES}

Found = tuple[Identity, Match]


def stable_form(context: RewriteContext) -> Iterator[Candidate]:
    """Yield the stable form of each formula in `IDENTITIES` that the failing op is part of."""
    if context.origin is None or context.graph.forward is None or context.finding.cause == "divergence":
        return
    file, origin = context.origin.file, context.origin.node
    formulas = _formulas(file, origin)
    for identity, match in formulas:
        if not any(node is origin for node, _ in match.ops):
            continue
        result = _try(context, identity, match, match)
        # Other formulas on the very same operand get their stable form too, as log(1 - p) does beside
        # log(p). It changes no mathematics, and they may share a variable that holds the bad value.
        inside = {node for _, each in formulas for node, _ in each.ops[1:]}
        others = [(i, m) for i, m in formulas if m is not match and m.operands == match.operands]
        others = [(i, m) for i, m in others if m.root not in inside and match.root not in inside]
        group = [(identity, match), *((i, m) for i, m in others if result and _try(context, i, m, match))]
        if result and _leaves_no_reader(file, origin, group) and (changes := _stable_changes(file, group)):
            reason = "with a margin" if identity.domain else "which never forms the value that fails"
            yield Candidate(f"Use {identity.name}, {reason}.", changes, result, identity.caveat)


def _formulas(file: SourceFile, origin: ast.AST) -> list[Found]:
    """Return the expressions in the origin's function that have a stable form, the longest first."""
    scope, found = file.scope(origin), []
    for node in ast.walk(scope):
        if isinstance(node, ast.Call | ast.BinOp) and (use := usage(file, node)) and use.name in OUTERMOST:
            matches = ((each, patterns.match_template(file, node, each.unstable)) for each in IDENTITIES)
            found += [(each, match) for each, match in matches if match and file.scope(node) is scope][:1]
    return sorted(found, key=lambda each: -len(each[1].ops))


def _recorded_operands(context: RewriteContext, match: Match) -> tuple[dict[str, Any], Any] | None:
    """Return the values of a match's operands and of its `dim`, from the calls that read them."""
    values = {name: value for name, node in match.operands.items() if (value := literal(node)) is not None}
    dim = literal(match.options.get("dim"))
    for node, use in match.ops:
        if reader := context.recorded_at(node, use):
            dim = reader.get("dim") if dim is None else dim
            first = next((each for each in use.operands if literal(each) is None), None)
            for name, operand in match.operands.items():
                if operand is first and isinstance(reader.call.args[0], Tensor):
                    values[name] = reader.call.args[0]
    return (values, dim) if len(values) == len(match.operands) else None


def _try(context: RewriteContext, identity: Identity, match: Match, failing: Match) -> TrialResult | None:
    """Try a match on the operands that were recorded for the `failing` match, which may be the same."""
    if (recorded := _recorded_operands(context, failing)) is None:
        return None
    values, dim = recorded
    dim = dim if match is failing else literal(match.options.get("dim"))
    keepdim = literal(match.options["keepdim"]) if "keepdim" in match.options else False
    near = None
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
