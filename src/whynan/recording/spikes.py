"""The statistic that detects a spike in one optimizer's loss or gradient.

A value's *excess* is how far it lies above `usual`, the median of the last `WINDOW` ordinary steps, or else
how far below both that and zero. It is a leap if its *spike score*, excess / reach, is above `THRESHOLD`.
The *reach* is the excess that this run has shown to be ordinary. It is the largest of these:

- The largest excess in the window. Losses have heavy tails, so a standard deviation says too little.
- The largest excess that any of the last `MEMORY` ordinary steps had in its time. That remembers rare events,
  such as the last batch of an epoch, and forgets the high losses from which the run came down.
- A share of the quantity's size, so that a smooth or clipped curve does not make every ripple a spike. The
  size is that of `usual`, or the whole run's root mean square, up to 1, for a run that has converged near 0.

docs/spikes.md has the same for users, and benchmarks/spikes.py measures any change to it.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass

from whynan.results.spike import SpikeQuantity

THRESHOLD = 7.0
WINDOW = 128
MEMORY = 1024
SHARES: dict[SpikeQuantity, float] = {"loss": 0.15, "gradient": 1.5}
BLOCK = 16
"""The baseline is worked out anew after this many ordinary steps, so other steps only compare and append."""
EPISODE = 32
"""For this many steps from a leap on, the baseline learns nothing."""
PATIENCE = 5
"""The most leaps that one episode has. Any more are taken for a change of level."""


@dataclass(frozen=True)
class Leap:
    quantity: SpikeQuantity
    """The loss if that leapt, and otherwise the gradient's norm."""
    value: float
    usual: float
    is_new: bool
    """Whether it is the first for `EPISODE` steps, and so no aftermath of another."""


class _Baseline:
    """The ordinary values of one quantity. Those from `low` to `high` score no more than `THRESHOLD`."""

    def __init__(self, quantity: SpikeQuantity) -> None:
        self.quantity = quantity
        self._excesses = deque([0.0], maxlen=MEMORY // BLOCK)
        self._count, self._norm = 0, 0.0
        self.start_again()

    def start_again(self) -> None:
        """Forget the level, and take any value for ordinary until a block has shown the new one."""
        self.usual, self.low, self.high = 0.0, -math.inf, math.inf
        self._window: deque[float] = deque(maxlen=WINDOW)
        self._block: list[float] = []

    def learn(self, value: float) -> None:
        self._block.append(value)
        if len(self._block) >= BLOCK:
            self._end_block()

    def _end_block(self) -> None:
        block, self._block = self._block, []
        if self._window:
            self._excesses.append(self._excess(min(block), max(block)))
        self._count, self._norm = self._count + len(block), math.hypot(self._norm, *block)
        self._window.extend(block)
        ordered = sorted(self._window)
        self.usual = ordered[len(ordered) // 2]
        seen = max(self._excess(ordered[0], ordered[-1]), max(self._excesses))
        caution = max(WINDOW / 2 / len(ordered), 1) ** 2  # A few steps show little of the tails.
        size = max(abs(self.usual), min(self._norm / math.sqrt(self._count), 1))
        reach = max(caution * seen, SHARES[self.quantity] * size) or math.inf  # Zeros alone show no scale.
        self.low, self.high = min(self.usual, 0) - THRESHOLD * reach, self.usual + THRESHOLD * reach

    def _excess(self, lowest: float, highest: float) -> float:
        return max(highest - self.usual, min(self.usual, 0) - lowest)


class SpikeDetector:
    """Judges the steps of one optimizer. It need not be told whether a step that leapt was skipped."""

    def __init__(self) -> None:
        self._losses, self._gradients = _Baseline("loss"), _Baseline("gradient")
        self._step = 0
        self._last_leap = -math.inf
        self._episode_end = 0
        self._leaps = 0
        """How many steps of the latest episode scored above the threshold."""

    def judge(self, loss: float | None, gradient_norm: float) -> Leap | None:
        """Return the leap of the step that is about to update, if it has one. Both values must be finite."""
        losses, gradients = self._losses, self._gradients
        self._step += 1
        leap = None
        if loss is not None and not losses.low <= loss <= losses.high:
            leap = self._leap(losses, loss)
        elif gradient_norm > gradients.high:
            leap = self._leap(gradients, gradient_norm)
        elif self._step > self._episode_end:
            gradients.learn(gradient_norm)
            if loss is not None:
                losses.learn(loss)
        if self._step == self._episode_end and self._level_has_changed():
            losses.start_again()
            gradients.start_again()
        return leap

    def _leap(self, baseline: _Baseline, value: float) -> Leap | None:
        if self._step > self._episode_end:
            self._episode_end, self._leaps = self._step + EPISODE - 1, 0
        is_new = self._step - self._last_leap > EPISODE
        self._last_leap, self._leaps = self._step, self._leaps + 1
        return Leap(baseline.quantity, value, baseline.usual, is_new) if self._leaps <= PATIENCE else None

    def _level_has_changed(self) -> bool:
        """Return whether the episode that is ending had too many leaps, and had not calmed down."""
        return self._leaps > PATIENCE and self._step - self._last_leap < EPISODE // 4
