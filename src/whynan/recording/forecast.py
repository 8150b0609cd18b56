"""Warnings ahead of a failure: growth on its way to an overflow, and short float16 headroom."""

from __future__ import annotations

import math

from whynan.recording.growth import (
    BEYOND_ANY_TARGET,
    MIN_FACTOR,
    Growth,
    after_learning,
    find_growth,
    is_learning,
    leader,
    weight_growth,
)
from whynan.recording.log import Key, Log, Row
from whynan.reports.figures import figure
from whynan.results.history import Alert, Quantity, spoken

HALF_MAX = 65504.0
SHORT_HEADROOM = 4.0
WATCHED: tuple[Key, ...] = (("loss", None), ("activation", None), ("gradient", None), ("weight", None))


class Forecaster:
    """Looks at each new row of one optimizer's log. Nearly always that takes a few comparisons."""

    def __init__(self) -> None:
        self._worth_a_look: dict[Key, float] = {}

    def divergence(self, log: Log, limits: dict[Quantity, float], never_reset: bool) -> Alert | None:
        row = log.rows[-1]
        growths = [growth for key in WATCHED if (growth := self._growth(log, key))]
        if not growths:
            return None
        everything = log.series(0)
        growths = [after_learning(each, everything.get(("loss", None))) for each in growths]
        growth = growths[0]
        if is_learning(everything.get(("loss", None)), growth.onset) and growth.peak < BEYOND_ANY_TARGET:
            return None
        rates = [each.values.get(("lr", None), 0) for each in log.rows if each.step >= growth.onset]
        if rates[-1] < max(rates[-4:]) / 2:  # what drove it has just been eased
            return None
        # Growth that the weights take no part in comes from the data, and the run may well come through.
        weights = [s for s in everything.values() if s.quantity == "weight" and s.layer is not None]
        if (layer := leader(weight_growth(weights, growth.onset), 2.0)) is None:
            return None
        # The first of the growths is the least noisy. The others matter where their dtype ends sooner.
        racing = {limits[each.series.quantity]: each for each in reversed(growths)}
        left = min(each.steps_until(limit) for limit, each in racing.items())
        left = int(float(f"{left:.2g}"))
        signed = dict(growth.series.points())
        advice = "A lower learning rate is the usual cure."
        if never_reset:
            advice = "The gradients are not reset in each step: call zero_grad() before backward()."
        elif max(list(signed.values())[-4:]) < 0:
            advice = "The loss may have no lower bound."
        text = (
            f"training is diverging at step {row.step}: {growth.series.name} has gone from "
            f"{figure(signed[growth.onset])} to {figure(signed[row.step])} since step {growth.onset}, "
            f"and the weights of {spoken(layer)} grew first. At this rate it overflows in about {left:,} "
            f"step{'s' * (left != 1)}{', sooner if it speeds up' * (left > 3)}. {advice}"
        )
        return Alert(kind="divergence", step=row.step, text=text, steps_left=left)

    def _growth(self, log: Log, key: Key) -> Growth | None:
        value = abs(log.rows[-1].values.get(key, math.nan))
        if not 0 < value < math.inf:
            return None
        # What starts near zero, or has fallen near zero, may rise a thousandfold in good health.
        if value < self._worth_a_look.setdefault(key, MIN_FACTOR * max(value, 1.0)):
            return None
        self._worth_a_look[key] = 1.5 * value
        growth = find_growth(log.series(0, [key])[key])
        return growth if growth and growth.steps[-1] == log.rows[-1].step else None


def headroom(row: Row, half: dict[Key, float]) -> Alert | None:
    """A warning if one of these float16 magnitudes is close to the largest that float16 holds."""
    # A value at the very limit is a mask, or has been clamped there on purpose.
    close = [(value, key) for key, value in half.items() if 1 / SHORT_HEADROOM < value / HALF_MAX < 0.98]
    if not close:
        return None
    value, (quantity, layer) = max(close, key=lambda pair: pair[0])
    subject = f"the {quantity}" if layer is None else f"the {quantity} of {spoken(layer)}"
    text = (
        f"float16 headroom is short at step {row.step}: {subject} has reached {figure(value)}, and "
        f"float16 ends at 65,504. Compute it in bfloat16 or float32, or scale it down."
    )
    return Alert(kind="headroom", step=row.step, text=text)
