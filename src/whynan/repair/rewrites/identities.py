"""Formulas that have a stable form: log(softmax(x)) is log_softmax(x)."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from whynan.repair import templates
from whynan.repair.scene import Repair, Scene
from whynan.repair.source import Change, SourceFile
from whynan.repair.trial import Result
from whynan.repair.usage import Usage, literal, usage
from whynan.repair.variables import Borrower, is_plain, readers, resolve


@dataclass(frozen=True)
class Identity:
    """`unstable` matches any spelling of its ops, through variables. `{over}` stands for `dim` and `keepdim`."""

    name: str
    unstable: str
    stable: str
    caveat: str = ""


IDENTITIES = (
    Identity("log_softmax", "{x}.softmax({dim}).log()", "{x}.log_softmax({dim})"),
    Identity("log_softmax", "({x}.exp() / {x}.exp().sum({over})).log()", "{x}.log_softmax({dim})"),
    Identity("softmax", "{x}.exp() / {x}.exp().sum({over})", "{x}.softmax({dim})"),
    Identity("softmax", "{x}.exp() / {x}.exp().sum()", "{x}.flatten().softmax(0).view_as({x})"),
    Identity("logsigmoid", "{x}.sigmoid().log()", "{F}.logsigmoid({x})"),
    Identity("logsigmoid", "(1 - {x}.sigmoid()).log()", "{F}.logsigmoid(-{x})"),
    Identity("logsigmoid", "(-{x}.sigmoid()).log1p()", "{F}.logsigmoid(-{x})"),
    Identity("softplus", "(1 + {x}.exp()).log()", "{F}.softplus({x})"),
    Identity("softplus", "{x}.exp().log1p()", "{F}.softplus({x})"),
    Identity("sigmoid", "1 / (1 + (-{x}).exp())", "{x}.sigmoid()"),
    Identity("sigmoid", "1 / (1 + {x}.exp())", "(-{x}).sigmoid()"),
    Identity("sigmoid", "{x}.exp() / (1 + {x}.exp())", "{x}.sigmoid()"),
    Identity("logsumexp", "{x}.exp().sum({over}).log()", "{x}.logsumexp({over})"),
    Identity("logsumexp", "{x}.exp().sum().log()", "{x}.flatten().logsumexp(0)"),
    Identity("logaddexp", "({x}.exp() + {y}.exp()).log()", "{torch}.logaddexp({x}, {y})"),
    Identity("the exponent itself", "{x}.exp().log()", "{x}"),
    Identity("expm1", "({x}.exp() - 1).log()", "{x} + (-(-{x}).expm1()).log()"),
    Identity("expm1", "(1 - {x}.exp()).log()", "(-{x}.expm1()).log()"),
    Identity("softplus", "{x}.cosh().log()", "{x} + {F}.softplus(-2 * {x}) - 0.69314718056"),
    Identity("softplus", "(1 - {x}.tanh() ** 2).log()", "2 * (0.69314718056 - {x} - {F}.softplus(-2 * {x}))"),
    Identity("a sum of logarithms", "{x}.prod({over}).log()", "{x}.log().sum({over})"),
    Identity("a sum of logarithms", "{x}.prod().log()", "{x}.log().sum()"),
    *(
        Identity(
            "slogdet",
            unstable,
            "{x}.slogdet().logabsdet",
            "It takes |det|, as a change of variables does; a covariance should not need that.",
        )
        for unstable in ("{x}.logdet()", "{x}.det().log()", "{x}.det().abs().log()")
    ),
)
ATEN_NAMES = {"softmax": ("_softmax",), "det": ("_linalg_det",), "logdet": ("_linalg_slogdet",)}
COMMUTATIVE = ("add", "mul")


@dataclass
class Match:
    identity: Identity
    root: ast.expr
    operands: dict[str, ast.expr] = field(default_factory=dict)
    options: dict[str, ast.expr] = field(default_factory=dict)
    """`dim` and `keepdim`, as written."""
    ops: list[tuple[ast.expr, Usage]] = field(default_factory=list)
    variables: list[ast.Name] = field(default_factory=list)


def stable_form(scene: Scene) -> Iterator[Repair]:
    if scene.origin is None or scene.record.forward is None or scene.finding.cause == "divergence":
        return
    file, origin = scene.origin.file, scene.origin.node
    matches = _matches(file, file.scope(origin))
    for match in matches:
        if not any(node is origin for node, _ in match.ops):
            continue
        # The same operand often has a twin formula, which would fail next: log(p) and log(1 - p).
        twins = [other for other in matches if other is not match and other.operands == match.operands]
        result = _try(scene, match, match)
        group = [match, *(twin for twin in twins if _try(scene, twin, match))]
        if result and _leaves_no_reader(file, origin, group) and (changes := _changes(file, group)):
            advice = f"Use {match.identity.name}, which never forms the intermediate value that fails."
            yield Repair(advice, changes, result.text, match.identity.caveat)


def _matches(file: SourceFile, scope: ast.AST) -> list[Match]:
    """Each outermost expression of a scope that has a stable form."""
    found: list[Match] = []
    for node in ast.walk(scope):
        if not isinstance(node, ast.Call | ast.BinOp) or file.scope(node) is not scope:
            continue
        if any(match.root in file.ancestors(node) for match in found):
            continue
        for identity in IDENTITIES:
            match = Match(identity, node)
            if _match(file, node, *_pattern(identity.unstable), match):
                found.append(match)
                break
    return found


@functools.cache
def _pattern(template: str) -> tuple[SourceFile, ast.expr]:
    text = template.format_map({name: name for name in templates.fields(template)})
    tree = ast.parse(text)
    assert isinstance(tree.body[0], ast.Expr)
    return SourceFile("", text, tree), tree.body[0].value


def _match(file: SourceFile, node: ast.expr, patterns: SourceFile, pattern: ast.expr, match: Match) -> bool:
    if isinstance(pattern, ast.Constant):
        return bool(literal(node) == pattern.value)
    if isinstance(pattern, ast.Name):
        bound = match.operands.setdefault(pattern.id, node)
        repeated = file.statement(bound) is file.statement(node) and ast.dump(bound) == ast.dump(node)
        return bound is node or (repeated and is_plain(node))
    wanted, value = usage(patterns, pattern), resolve(file, node)
    found = usage(file, value)
    if wanted is None or found is None or found.in_place or found.name != wanted.name:
        return False
    operands = _take_options(wanted, found, match)
    if operands is None:
        return False
    match.ops.append((value, found))
    while isinstance(node, ast.Name) and node is not value:
        match.variables.append(node)
        node = value
    if found.name in COMMUTATIVE and literal(operands[1]) is not None:
        operands.reverse()
    return all(_match(file, a, patterns, b, match) for a, b in zip(operands, wanted.operands, strict=False))


def _take_options(wanted: Usage, found: Usage, match: Match) -> list[ast.expr] | None:
    """The operands of `found`, once its `dim` and `keepdim` are noted. None if its arguments do not fit."""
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
    match.options.update(options)
    return [found.operands[0]]


def _recorded(scene: Scene, match: Match) -> tuple[dict[str, Tensor], Any] | None:
    """The values of a match's operands and of its `dim`, from the calls that read them."""
    values, dim = {}, literal(match.options.get("dim"))
    for node, use in match.ops:
        if step := scene.step_at(node, *ATEN_NAMES.get(use.name, (use.name,))):
            dim = step.call.get("dim") if dim is None else dim
            for name, operand in match.operands.items():
                if operand is use.subject:
                    values[name] = step.call.args[0]
    complete = len(values) == len(match.operands) and all(isinstance(v, Tensor) for v in values.values())
    return (values, dim) if complete else None


def _try(scene: Scene, match: Match, witness: Match) -> Result | None:
    """Try a match on the operands that were recorded for `witness`."""
    if (recorded := _recorded(scene, witness)) is None:
        return None
    values, dim = recorded
    dim = dim if match is witness else literal(match.options.get("dim"))
    keepdim = literal(match.options["keepdim"]) if "keepdim" in match.options else False

    def formula(template: str) -> Any:
        template = template.replace("{over}", "{dim}, {keepdim}")
        return lambda *tensors: templates.evaluate(
            template, **dict(zip(values, tensors, strict=True)), dim=dim, keepdim=keepdim
        )

    if match is witness and "dim" not in match.options and dim is not None:  # a Softmax module knows its own
        match.options["dim"] = ast.Constant(dim)
    before, after = formula(match.identity.unstable), formula(match.identity.stable)
    return scene.trial.compare(
        before, after, list(values.values()), in_float64=True, must_fail=match is witness
    )


def _leaves_no_reader(file: SourceFile, origin: ast.AST, group: list[Match]) -> bool:
    """Whether the bad value goes unused afterwards. It is still computed where it has a variable of its own."""
    match = group[0]
    replaced = [variable for each in group for variable in each.variables]
    for variable in match.variables:
        value = resolve(file, variable)
        carries = any(part is origin or _names(file, part, origin) for part in ast.walk(value))
        if carries and not all(reader in replaced for reader in readers(file, value) or [None]):
            return False
    return True


def _names(file: SourceFile, node: ast.AST, origin: ast.AST) -> bool:
    return isinstance(node, ast.Name) and origin in ast.walk(resolve(file, node))


def _changes(file: SourceFile, group: list[Match]) -> list[Change] | None:
    borrower, changes = Borrower(file), []
    for match in group:
        stable, parts = match.identity.stable, {}
        for name, node in match.operands.items():
            stays = match.root in file.ancestors(node) and templates.fields(stable).count(name) == 1
            hint = (
                "logits"
                if "sigmoid" in match.identity.name or "softmax" in match.identity.name
                else "operand"
            )
            if (text := file.text_of(node) if stays else borrower.text(node, hint, match.root)) is None:
                return None
            parts[name] = text
        options = {name: f"{name}={ast.unparse(node)}" for name, node in match.options.items()}
        stable = stable.replace("{over}", ", ".join(options.values())).replace(
            "{dim}", options.get("dim", "")
        )
        if (text := templates.fill(stable, file, match.root, parts)) is None:
            return None
        changes.append(file.replace_expression(match.root, text))
    return borrower.completed(changes)
