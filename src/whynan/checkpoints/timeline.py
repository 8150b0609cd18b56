"""Putting several checkpoints in order, to see what grew and where to resume."""

from __future__ import annotations

import os
from collections.abc import Sequence

from whynan.checkpoints.folders import natural_key
from whynan.results.checkpoints import Checkpoint, GrownLayer, Part, Progress, Timeline

GROWN = 2.0
"""A layer is named if its largest weight grew by this factor."""
SURGED = 10.0
"""If it grew by this factor in a run that then failed, an earlier checkpoint is offered too."""
FLOOR = 0.01
"""Growth is measured from no less than this, because some layers start at zero."""
ORDERS = (
    (Progress.EPOCH, Progress.STEP),  # Some runs count their steps anew in each epoch.
    (Progress.STEP,),
    (Progress.EPOCH, Progress.OPTIMIZER_STEP),
    (Progress.EPOCH,),
    (Progress.OPTIMIZER_STEP,),
)


def line_up(checkpoints: Sequence[Checkpoint]) -> Timeline:
    order = next((o for o in ORDERS if all(set(o) <= c.progress.keys() for c in checkpoints)), ())

    def position(checkpoint: Checkpoint) -> tuple[list[int], bool, list[tuple[str, int]]]:
        # Trainer saves the final model in the folder that holds its checkpoints.
        is_final = any(other.path.startswith(checkpoint.path + os.sep) for other in checkpoints)
        counts = [checkpoint.progress[counter] for counter in order]
        return counts, is_final or checkpoint.path == os.curdir, natural_key(checkpoint.path)

    ordered = tuple(sorted(checkpoints, key=position))
    if not _is_one_run(ordered):
        return Timeline(ordered, order, False, (), None, None)
    grown = _grown_layers(ordered)
    fit = [at for at, checkpoint in enumerate(ordered) if not checkpoint.worst]
    calm = [at for at in fit if all(_factor(g.first, g.magnitudes[at] or 0.0) < SURGED for g in grown)]
    has_surged = calm and calm[-1] < fit[-1] < len(ordered) - 1
    last_fit = ordered[fit[-1]] if fit else None
    return Timeline(ordered, order, True, grown, last_fit, ordered[calm[-1]] if has_surged else None)


def _is_one_run(checkpoints: Sequence[Checkpoint]) -> bool:
    """Return True if they all have a weight's name in common, or if none has weights."""
    names = [{t.name for t in c.tensors if t.part is Part.MODEL and t.tally.size} for c in checkpoints]
    return bool(set.intersection(*names)) or not any(names)


def _grown_layers(checkpoints: Sequence[Checkpoint]) -> tuple[GrownLayer, ...]:
    grown = []
    for name in dict.fromkeys(name for checkpoint in checkpoints for name in checkpoint.layers):
        magnitudes = tuple(checkpoint.layers.get(name) for checkpoint in checkpoints)
        known = [magnitude for magnitude in magnitudes if magnitude is not None]
        if _factor(known[0], max(known)) >= GROWN:
            grown.append(GrownLayer(name, magnitudes, known[0], max(known)))
    return tuple(sorted(grown, key=lambda layer: -_factor(layer.first, layer.peak)))


def _factor(first: float, later: float) -> float:
    return later / max(first, FLOOR)
