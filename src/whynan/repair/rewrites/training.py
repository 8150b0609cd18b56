"""Edits to the training loop and to the optimizer's settings."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from whynan.ops.syntax import is_explicit, literal
from whynan.repair import argparse_defaults, learning_rates, templates
from whynan.repair.context import AstRef, Candidate, RewriteContext
from whynan.repair.source import Change
from whynan.repair.templates import number
from whynan.repair.trial import Trial
from whynan.repair.usage import calls_named, imported
from whynan.repair.variables import block_of, is_plain
from whynan.results.history import OptimizerRecord

ADAPTIVE = ("Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad")


def reset_gradients(context: RewriteContext) -> Iterator[Candidate]:
    backward = next(filter(None, context.related("never-reset")), None)
    for record in _optimizers(context):
        stepped = context.locate(record.stepped)
        if (
            not (backward and stepped and record.never_reset)
            or (optimizer := _stepped_optimizer(stepped)) is None
        ):
            continue
        file, step = stepped.file, stepped.file.statement(stepped.node)
        reset, block = f"{file.text_of(optimizer)}.zero_grad()", block_of(file, step)
        passes = [statement for statement in block if calls_named(file, "backward", within=statement)]
        if passes == [backward.file.statement(backward.node)]:
            change = file.insert_before(passes[0], reset)
        else:  # gradients are accumulated on purpose, over several passes
            change = file.insert_after(step, reset)
        yield Candidate("Reset the gradients once for each update.", [change])


def reset_by_hand(context: RewriteContext) -> Iterator[Candidate]:
    if not any(record.by_hand and record.never_reset for record in _optimizers(context)):
        return
    changes = [
        file.insert_after(file.statement(gradient), f"{file.text_of(gradient)} = None")
        for file in context.files
        for _, gradient in learning_rates.updates_by_hand(file)
    ]
    if changes and context.finding.cause == "divergence":
        yield Candidate("Reset each gradient after its update.", changes)


def _stepped_optimizer(ref: AstRef) -> ast.expr | None:
    """The `optimizer` of `optimizer.step()` or of `scaler.step(optimizer)`."""
    match ref.node:
        case ast.Call(ast.Attribute(owner, "step"), []):
            return owner if is_plain(owner) else None
        case ast.Call(ast.Attribute(owner, "step"), [optimizer]) if "scaler" in ast.unparse(owner).lower():
            return optimizer if is_plain(optimizer) else None
    return None


def lower_rate(context: RewriteContext) -> Iterator[Candidate]:
    divergence = context.finding.divergence
    if context.finding.cause != "divergence" or divergence is None or divergence.layer is None:
        return
    diagnosed = context.finding.fix.text if context.finding.fix else ""
    blamed = "learning rate" in diagnosed
    found, flag = argparse_defaults.at_their_defaults(context, _rates(context))
    caveat = f"This also divides any {flag} that you pass: a lower {flag} needs no edit." if flag else ""
    first = int(divergence.lr_divisor)
    milder = [first // less for less in (10, 100, 1000) if first > less]
    for factor in (first, first * 10, first * 100, *milder) if found else ():
        yield Candidate(
            diagnosed
            if blamed and factor == first
            else f"Lower the learning rate by a factor of {factor:,}.",
            [_divided(rate, factor) for rate in found],
            caveat=caveat or "Tune it from there.",
            needs_a_run=not blamed or factor < first,
            lr_divisor=float(factor),
        )


def _rates(context: RewriteContext) -> list[AstRef]:
    """Every expression that the learning rate is proportional to, or none if one cannot be found."""
    if any(record.by_hand for record in _optimizers(context)):
        found = [
            AstRef(file, rate) for file in context.files for rate, _ in learning_rates.updates_by_hand(file)
        ]
    else:
        given = [learning_rates.of_optimizer(ref) for ref in _constructors(context)]
        files = dict.fromkeys([*context.files, *(ref.file for refs in given for ref in refs)])
        scheduled = [ref for file in files for ref in learning_rates.of_schedules(file)]
        found = [*itertools.chain(*given), *scheduled] if all(given) else scheduled
    if not found and len(records := _optimizers(context)) == 1:
        named = [
            ref
            for file in context.files
            for ref in learning_rates.of_configuration(file, records[0].initial_lr)
        ]
        found = named if len(named) == 1 else []
    return _at_their_definitions(found)


def _at_their_definitions(refs: list[AstRef]) -> list[AstRef]:
    """With a variable's one assignment in the place of its uses, where those are all among `spots`."""
    nodes = {ref.node for ref in refs}
    moved: dict[ast.AST, AstRef] = {}
    for ref in refs:
        name = ref.node.id if isinstance(ref.node, ast.Name) else None
        uses = {node for node in ref.file.parents if isinstance(node, ast.Name) and node.id == name}
        match [ref.file.parents[use] for use in uses - nodes]:
            case [ast.Assign([ast.Name()], ast.Constant() as value)]:
                moved[value] = AstRef(ref.file, value)
            case _:
                moved[ref.node] = ref
    return list(moved.values())


def _divided(rate: AstRef, factor: int) -> Change:
    file, node = rate.file, rate.node
    if isinstance(value := literal(node), int | float):
        return file.replace(node, number(value / factor))
    if isinstance(node, ast.List | ast.Tuple):  # one for each group
        return file.replace(
            node, file.text_with(node, [_divided(AstRef(file, e), factor) for e in node.elts])
        )
    return file.replace(node, str(templates.fill(f"{{x}} / {factor}", file, node, {"x": file.text_of(node)})))


def larger_adam_epsilon(context: RewriteContext) -> Iterator[Candidate]:
    """In float16 the default epsilon of 1e-8 is 0, and so is the square of a small gradient."""
    step = context.record.culprit
    if (
        context.finding.phase != "optimizer"
        or step is None
        or step.name != "addcdiv"
        or context.dtype != torch.float16
    ):
        return
    made = [ref for ref in _constructors(context) if ref.usage and ref.usage.name in ADAPTIVE]
    numerators, denominators = (_joined(step.call.get(name)) for name in ("tensor1", "tensor2"))
    epsilon = 1e-4
    result = Trial(order=0).compare(
        torch.div,
        lambda top, bottom: top / (bottom + epsilon),
        [numerators, denominators],
        may_move=denominators < 100 * epsilon,
    )
    if made and result:
        changes = [
            s.file.set_keyword(s.node, "eps", number(epsilon)) for s in made if isinstance(s.node, ast.Call)
        ]
        caveat = (
            "Weights with small gradients then move more slowly. Float32 weights under autocast avoid that."
        )
        yield Candidate("Give the optimizer an epsilon that float16 can hold.", changes, result.text, caveat)


def _joined(tensors: Tensor | list[Tensor]) -> Tensor:
    return tensors if isinstance(tensors, Tensor) else torch.cat([each.flatten() for each in tensors])


def _optimizers(context: RewriteContext) -> tuple[OptimizerRecord, ...]:
    return context.history.optimizers if context.history else ()


def _constructors(context: RewriteContext) -> list[AstRef]:
    """Where the optimizers were made: as recorded, or else the only such call in the user's files."""
    refs = [ref for record in _optimizers(context) if (ref := context.locate(record.created))]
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
