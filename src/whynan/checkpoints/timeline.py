"""Putting several checkpoints in order, to see what grew and where to resume."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence

from whynan.checkpoints.folders import natural_key
from whynan.results.checkpoints import Checkpoint, GrownLayer, Part, RunCount, Timeline

GROWN = 2.0
"""A layer is named if its largest weight grew by this factor."""
SURGED = 10.0
"""If it grew by this factor in a run that then failed, an earlier checkpoint is offered too."""
FLOOR = 0.01
"""Growth is measured from no less than this, because some layers start at zero."""
ORDERS = (
    (RunCount.EPOCH, RunCount.STEP),  # Some runs count their steps anew in each epoch.
    (RunCount.STEP,),
    (RunCount.EPOCH, RunCount.OPTIMIZER_STEP),
    (RunCount.EPOCH,),
    (RunCount.OPTIMIZER_STEP,),
)


def line_up(given: Sequence[Checkpoint]) -> Timeline:
    checkpoints, unrelated = _split_by_model(given)
    if not checkpoints:
        return Timeline((), unrelated, (), (), None, None)
    order = next((o for o in ORDERS if all(set(o) <= c.progress.keys() for c in checkpoints)), ())

    def position(checkpoint: Checkpoint) -> tuple[list[int], bool, list[tuple[str, int]]]:
        # Trainer saves the final model in the folder that holds its checkpoints.
        is_final = any(other.path.startswith(checkpoint.path + os.sep) for other in checkpoints)
        counts = [checkpoint.progress[counter] for counter in order]
        return counts, is_final or checkpoint.path == os.curdir, natural_key(checkpoint.path)

    ordered = tuple(sorted(checkpoints, key=position))
    grown = _grown_layers(ordered)
    fit = [at for at, checkpoint in enumerate(ordered) if not checkpoint.worst]
    fit = [at for at in fit if ordered[at].count(Part.OPTIMIZER)] or fit
    calm = [at for at in fit if all(_factor(g.first, g.magnitudes[at] or 0.0) < SURGED for g in grown)]
    has_surged = calm and calm[-1] < fit[-1] and any(later.worst for later in ordered[fit[-1] :])
    last_fit = ordered[fit[-1]] if fit else None
    return Timeline(ordered, unrelated, order, grown, last_fit, ordered[calm[-1]] if has_surged else None)


def _split_by_model(given: Sequence[Checkpoint]) -> tuple[list[Checkpoint], tuple[Checkpoint, ...]]:
    """Return the two or more checkpoints that have the commonest weight, and the rest."""
    weights = {c.path: [t.name for t in c.tensors if t.part is Part.MODEL and t.tally.size] for c in given}
    counts = Counter(name for names in weights.values() for name in dict.fromkeys(names))
    shared = [name for name, count in counts.most_common(1) if count > 1]
    related = {path for path, names in weights.items() if shared and shared[0] in names}
    return [c for c in given if c.path in related], tuple(c for c in given if c.path not in related)


def _grown_layers(checkpoints: Sequence[Checkpoint]) -> tuple[GrownLayer, ...]:
    grown = []
    for name in dict.fromkeys(name for checkpoint in checkpoints for name in checkpoint.layers):
        weights = [checkpoint.layers.get(name) for checkpoint in checkpoints]
        magnitudes = tuple(weight.tally.magnitude if weight else None for weight in weights)
        known = [(weight.tally.magnitude, weight.name) for weight in weights if weight]
        (first, _), (peak, peak_tensor) = known[0], max(known)
        if _factor(first, peak) >= GROWN:
            grown.append(GrownLayer(name, magnitudes, first, peak, peak_tensor))
    return tuple(sorted(grown, key=lambda layer: -_factor(layer.first, layer.peak)))


def _factor(first: float, later: float) -> float:
    return later / max(first, FLOOR)
