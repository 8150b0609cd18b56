"""Edits to the training loop and to the optimizer's settings."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from whynan.repair import options, rates, templates
from whynan.repair.scene import Repair, Scene, Spot
from whynan.repair.source import Change
from whynan.repair.templates import number
from whynan.repair.trial import Trial
from whynan.repair.usage import calls_named, imported, is_explicit, literal
from whynan.repair.variables import block_of, is_plain
from whynan.results.history import OptimizerRecord

ADAPTIVE = ("Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad")


def reset_gradients(scene: Scene) -> Iterator[Repair]:
    backward = next(filter(None, scene.related("never-reset")), None)
    for record in _optimizers(scene):
        stepped = scene.spot(record.stepped)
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
        yield Repair("Reset the gradients once for each update.", [change])


def reset_by_hand(scene: Scene) -> Iterator[Repair]:
    if not any(record.by_hand and record.never_reset for record in _optimizers(scene)):
        return
    changes = [
        file.insert_after(file.statement(gradient), f"{file.text_of(gradient)} = None")
        for file in scene.files
        for _, gradient in rates.updates_by_hand(file)
    ]
    if changes and scene.finding.cause == "divergence":
        yield Repair("Reset each gradient after its update.", changes)


def _stepped_optimizer(spot: Spot) -> ast.expr | None:
    """The `optimizer` of `optimizer.step()` or of `scaler.step(optimizer)`."""
    match spot.node:
        case ast.Call(ast.Attribute(owner, "step"), []):
            return owner if is_plain(owner) else None
        case ast.Call(ast.Attribute(owner, "step"), [optimizer]) if "scaler" in ast.unparse(owner).lower():
            return optimizer if is_plain(optimizer) else None
    return None


def lower_rate(scene: Scene) -> Iterator[Repair]:
    divergence = scene.finding.divergence
    if scene.finding.cause != "divergence" or divergence is None or divergence.layer is None:
        return
    diagnosed = scene.finding.fix.text if scene.finding.fix else ""
    blamed = "learning rate" in diagnosed
    found, flag = options.at_their_defaults(scene, _rates(scene))
    caveat = f"This also divides any {flag} that you pass: a lower {flag} needs no edit." if flag else ""
    first = int(divergence.lr_divisor)
    milder = [first // less for less in (10, 100, 1000) if first > less]
    for factor in (first, first * 10, first * 100, *milder) if found else ():
        yield Repair(
            diagnosed
            if blamed and factor == first
            else f"Lower the learning rate by a factor of {factor:,}.",
            [_divided(rate, factor) for rate in found],
            caveat=caveat or "Tune it from there.",
            needs_a_run=not blamed or factor < first,
            lr_divisor=float(factor),
        )


def _rates(scene: Scene) -> list[Spot]:
    """Every expression that the learning rate is proportional to, or none if one cannot be found."""
    if any(record.by_hand for record in _optimizers(scene)):
        found = [Spot(file, rate) for file in scene.files for rate, _ in rates.updates_by_hand(file)]
    else:
        given = [rates.of_optimizer(spot) for spot in _constructors(scene)]
        files = dict.fromkeys([*scene.files, *(spot.file for spots in given for spot in spots)])
        scheduled = [spot for file in files for spot in rates.of_schedules(file)]
        found = [*itertools.chain(*given), *scheduled] if all(given) else scheduled
    if not found and len(records := _optimizers(scene)) == 1:
        named = [spot for file in scene.files for spot in rates.of_configuration(file, records[0].initial_lr)]
        found = named if len(named) == 1 else []
    return _at_their_definitions(found)


def _at_their_definitions(spots: list[Spot]) -> list[Spot]:
    """With a variable's one assignment in the place of its uses, where those are all among `spots`."""
    nodes = {spot.node for spot in spots}
    moved: dict[ast.AST, Spot] = {}
    for spot in spots:
        name = spot.node.id if isinstance(spot.node, ast.Name) else None
        uses = {node for node in spot.file.parents if isinstance(node, ast.Name) and node.id == name}
        match [spot.file.parents[use] for use in uses - nodes]:
            case [ast.Assign([ast.Name()], ast.Constant() as value)]:
                moved[value] = Spot(spot.file, value)
            case _:
                moved[spot.node] = spot
    return list(moved.values())


def _divided(rate: Spot, factor: int) -> Change:
    file, node = rate.file, rate.node
    if isinstance(value := literal(node), int | float):
        return file.replace(node, number(value / factor))
    if isinstance(node, ast.List | ast.Tuple):  # one for each group
        return file.replace(node, file.text_with(node, [_divided(Spot(file, e), factor) for e in node.elts]))
    return file.replace(node, str(templates.fill(f"{{x}} / {factor}", file, node, {"x": file.text_of(node)})))


def larger_adam_epsilon(scene: Scene) -> Iterator[Repair]:
    """In float16 the default epsilon of 1e-8 is 0, and so is the square of a small gradient."""
    step = scene.record.culprit
    if (
        scene.finding.phase != "optimizer"
        or step is None
        or step.name != "addcdiv"
        or scene.dtype != torch.float16
    ):
        return
    made = [spot for spot in _constructors(scene) if spot.usage and spot.usage.name in ADAPTIVE]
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
        yield Repair("Give the optimizer an epsilon that float16 can hold.", changes, result.text, caveat)


def _joined(tensors: Tensor | list[Tensor]) -> Tensor:
    return tensors if isinstance(tensors, Tensor) else torch.cat([each.flatten() for each in tensors])


def _optimizers(scene: Scene) -> tuple[OptimizerRecord, ...]:
    return scene.history.optimizers if scene.history else ()


def _constructors(scene: Scene) -> list[Spot]:
    """Where the optimizers were made: as recorded, or else the only such call in the user's files."""
    spots = [spot for record in _optimizers(scene) if (spot := scene.spot(record.created))]
    if not spots:
        spots = [
            Spot(file, node)
            for file in scene.files
            for node in ast.walk(file.tree)
            if isinstance(node, ast.Call)
            and (imported(file, node.func) or "").rpartition(".")[0] == "torch.optim"
        ]
        spots = spots if len(spots) == 1 else []
    unique = {spot.node: spot for spot in spots if isinstance(spot.node, ast.Call) and is_explicit(spot.node)}
    return list(unique.values())
