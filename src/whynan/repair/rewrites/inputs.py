"""Values that were bad from the start: memory never written, and gaps in the data."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Iterator

from whynan.repair import templates
from whynan.repair.scene import Repair, Scene, Spot
from whynan.repair.trial import count
from whynan.repair.usage import calls_named, imported, literal, usage

ZEROED = {
    "empty": "zeros",
    "empty_like": "zeros_like",
    "new_empty": "new_zeros",
    "Tensor": "zeros",
    "FloatTensor": "zeros",
}
CONVERSIONS = ("from_numpy", "tensor", "as_tensor", "Tensor", "FloatTensor")
MOST_IMPUTED = 0.25
WEIGHTS = re.compile(r"state_dict|Parameter|register_buffer|from_pretrained|\.(weight|bias)\b")


def initialise(scene: Scene) -> Iterator[Repair]:
    if scene.finding.cause != "uninitialized":
        return
    for spot in (scene.origin, *map(scene.spot, scene.finding.related)):
        use = spot and spot.usage
        if not (spot and use) or use.name not in ZEROED:
            continue
        file, call = spot.file, spot.node
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Attribute):
            continue
        if _is_weight_matrix(spot, call):  # units that start equal would stay equal
            drawn = file.text_with(call, [file.rename(call.func, "randn")])
            caveat = "Pick the scale that suits the layer. The draw also shifts every later random number."
            yield Repair(
                "Give the weight initial values.",
                [file.replace_expression(call, f"0.02 * {drawn}")],
                caveat=caveat,
            )
        else:
            caveat = "Whatever is never written reads as 0."
            yield Repair("Start from zeros.", [file.rename(call.func, ZEROED[use.name])], caveat=caveat)
        return


def _is_weight_matrix(spot: Spot, call: ast.Call) -> bool:
    owner = usage(spot.file, spot.file.parents[call])
    sizes = call.args[0].elts if call.args and isinstance(call.args[0], ast.Tuple | ast.List) else call.args
    is_matrix = sum(literal(size) != 1 for size in sizes) > 1 and imported(spot.file, call.func) is not None
    return is_matrix and owner is not None and owner.name == "Parameter"


def impute(scene: Scene) -> Iterator[Repair]:
    """A few missing values in data, where it becomes a tensor. Never in weights, and never past a mask for them."""
    finding, spot = scene.finding, scene.origin
    use, elements = spot and spot.usage, finding.elements
    if finding.cause != "bad-input" or not (spot and use and elements) or use.name not in CONVERSIONS:
        return
    file, call = spot.file, spot.node
    assert isinstance(call, ast.expr)
    masked = any(calls_named(each, "isnan", "nanmean", "nansum") for each in scene.files)
    lines = [place.source for place in (finding.origin, *finding.related, *finding.spread) if place]
    if masked or any(map(WEIGHTS.search, lines)) or elements.count > MOST_IMPUTED * math.prod(elements.shape):
        return
    if text := templates.fill(
        "{x}.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)", file, call, {"x": file.text_of(call)}
    ):
        advice = "Mend or drop these records where they are made. If they are missing values, impute them."
        caveat = f"This puts 0 for {count(elements.count, 'value')} here: right only if 0 is neutral for this data."
        yield Repair(advice, [file.replace_expression(call, text)], caveat=caveat)
