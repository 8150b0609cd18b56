"""The plan of a search: corners, then random points, then rounds of descents on each risky op."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from whynan.probing.calling import Attempt, CallOutcome, ProbedFunction
from whynan.probing.corners import corners
from whynan.probing.descent import Descent, Measurement
from whynan.probing.hazards import Hazard
from whynan.probing.meters import FaultMeter, HazardKey, HazardMeter, OutOfTime, Spot
from whynan.probing.sampling import PointSampler
from whynan.probing.space import Point

SAMPLES_PER_ROUND = 60
SCOUTS = 16
ROUNDS_AFTER_A_HIT = 2
"""The search goes on for so long, in case the function has another fault."""
MAX_HITS = 8
ROUNDS_PER_SECOND = 2
OPS_PER_SECOND = 8000
OPS_PER_CALL = 10
"""The plan is set in ops, and leaves a slow machine some slack. So the clock seldom decides where it ends."""
MIN_HANG = 0.25
"""Seconds. A shorter pause may be the machine's."""


class Hit(NamedTuple):
    """A point at which a plain call has failed."""

    point: Point
    spot: Spot | None
    """An op that makes a bad value there. It is None where only a mask or a factorization fails."""
    is_tiny: bool = False
    """Whether it has a value that all but vanishes. Data seldom does, so a more ordinary hit is sought."""


@dataclass
class Risk:
    """A hazard at one place in the source, and how near it has come."""

    hazard: Hazard
    nearest: float = math.inf
    start: tuple[float, Point | None] = (math.inf, None)
    """The least distance above 0 since its last descent, and the point that gave it."""
    has_moved: bool = False
    """A constant is no risk."""
    _first: bytes | None = field(default=None, repr=False)

    def note(self, distances: Point, point: Point) -> None:
        if len(distances):
            self.nearest = min(self.nearest, float(distances.min()))
            if (ahead := distances.min(where=distances > 0, initial=math.inf)) < self.start[0]:
                self.start = ahead, point
            if not self.has_moved:
                self.has_moved = self._first not in (None, seen := np.unique(distances)[:64].tobytes())
                self._first = seen

    @property
    def matters(self) -> bool:
        return self.has_moved and self.nearest < self.hazard.horizon


class InputSearch:
    def __init__(self, probed: ProbedFunction, seed: int, on_call: Callable[[], None]) -> None:
        self.probed, self._on_call = probed, on_call
        self.deadline = self._deadline_after_a_hit = math.inf
        self.hits: list[Hit] = []
        self.risks: dict[HazardKey, Risk] = {}
        self.calls: Counter[str] = Counter()
        """By the stage that made them."""
        self.refusals: dict[type, tuple[int, str]] = {}
        """For each type of exception, how often it was raised, and its first message."""
        self.unconfirmed = 0
        """How many failures a plain call did not repeat."""
        self.ran_out_of_time = False
        self.unending: Point | None = None
        """The point of a call that was cut off, after running far longer than any other."""
        self._running: tuple[float, Point] | None = None
        self._slowest, self._work_left = 0.0, math.inf
        self._sampler = PointSampler(probed.space, seed)
        self._stage = "example"
        self._tried: set[int] = set()
        self._harmless: set[Spot] = set()
        self._descends = True
        self._wanted_hits = MAX_HITS

    def begin(self) -> None:
        """Learn from the example, which must pass, which bad values are harmless and how to call it."""
        example = self.probed.space.example
        self._harmless = set(self._made_bad_values(example)[1])
        # A function may refuse a tensor that requires a gradient, as one that calls `numpy` does.
        self._descends = self.probed.call(example, for_descent=True).error is None
        self._try([example])

    def run(self, deadline: float, seconds: float, first: Iterable[Point] = (), hits: int = MAX_HITS) -> None:
        """Search until a plan for so many `seconds` is done, or it has so many `hits`, or the time is up.

        Once it has a hit, it leaves the second half of its time for explaining that.
        """
        self.deadline, self._wanted_hits = deadline, hits
        self._deadline_after_a_hit = (time.monotonic() + deadline) / 2
        try:
            self._stage = "corners"
            self._try(first)
            self._try(corners(self.probed.space))
            last = math.ceil(ROUNDS_PER_SECOND * seconds) if self.probed.space.searched else 0
            self._work_left = OPS_PER_SECOND * seconds
            for number in range(last):
                last = min(last, number + ROUNDS_AFTER_A_HIT) if self._ordinary_hits() else last
                if number < last and self._work_left > 0:
                    self._round(number)
        except OutOfTime:
            self.ran_out_of_time = True
            if self._running and time.monotonic() - self._running[0] > max(MIN_HANG, 20 * self._slowest):
                self.unending = self._running[1]

    def _round(self, number: int) -> None:
        self._stage = "random"
        self._try(self._sampler.sample() for _ in range(SAMPLES_PER_ROUND))
        self._stage = "descent"
        done: set[HazardKey] = set()
        while waiting := [key for key, risk in self.risks.items() if key not in done and risk.matters]:
            key = min(waiting, key=lambda key: key[1] == "branch")  # A descent may uncover more.
            done.add(key)
            if (key[1] != "branch" or number % 4 == 0) and (self._work_left > 0 or number == 0):
                self._descend(key, number)

    def _descend(self, key: HazardKey, number: int) -> None:
        def is_done() -> bool:
            return self._has_enough() or any(hit.spot == key[0] for hit in self._ordinary_hits())

        space, risk = self.probed.space, self.risks[key]
        descent = Descent(space, self._sampler, key, lambda point: self._measure(point, key))
        for _ in range(SCOUTS if number > 1 and key[1] == "singular" else 0):
            if not is_done():
                descent.scout(self._sampler.uniform())
        # The nearest point may be a corner from which nothing leads on, so the example gets a turn too.
        start = space.example if number == 1 or risk.start[1] is None else risk.start[1]
        rank = int(self._sampler.random.geometric(0.5)) - 1 if number > 2 and number % 2 else 0
        # A sum or a product further on may fail only when all elements are extreme.
        ranks = slice(None) if number % 4 == 2 else slice(rank, rank + 1)
        if not is_done():
            descent.run(start, ranks, is_done)
        risk.start = math.inf, None

    def _has_enough(self) -> bool:
        return len(self.hits) >= self._wanted_hits

    def _ordinary_hits(self) -> list[Hit]:
        return [hit for hit in self.hits if not hit.is_tiny]

    def _try(self, points: Iterable[Point]) -> None:
        for point in map(self.probed.space.snapped, points):
            if self._has_enough():
                return
            if (fingerprint := hash(point.tobytes())) not in self._tried:
                self._tried.add(fingerprint)
                self._measure(point, None)

    def _measure(self, point: Point, pursued: HazardKey | None) -> Measurement:
        """Call the function. In a descent, only the op that is pursued and any new ones are measured."""
        point, distances = self.probed.space.snapped(point), np.empty(0)
        meter = HazardMeter(
            self.probed.user_code,
            self.probed.state.outside,
            self.deadline,
            lambda key: pursued in (None, key) or key not in self.risks,
        )
        self.tick()
        self._running = time.monotonic(), point
        attempt = self.probed.call(point, meter, for_descent=self._descends)
        self._slowest, self._running = max(self._slowest, time.monotonic() - self._running[0]), None
        self.calls[self._stage] += 1
        self._work_left -= meter.ops + OPS_PER_CALL
        for key, hazard in meter.hazards.items():
            found = meter.distances(key)
            distances = found if key == pursued else distances
            if attempt.outcome is CallOutcome.FINITE:
                self.risks.setdefault(key, Risk(hazard)).note(found, point)
        if attempt.outcome is not CallOutcome.FINITE and not self._is_a_failure(attempt, point):
            distances = np.empty(0)
        return Measurement(point, attempt, meter, distances)

    def tick(self) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfTime
        self._on_call()

    def _is_a_failure(self, attempt: Attempt, point: Point) -> bool:
        """Keep a failure's new faults as hits, or else count the call as refused."""
        spots = [] if attempt.outcome is CallOutcome.REFUSED else self.faults_at(point)
        if not spots and attempt.error is not None:
            count, message = self.refusals.get(type(attempt.error), (0, str(attempt.error)))
            self.refusals[type(attempt.error)] = count + 1, message
            return False
        is_tiny = self.probed.space.has_tiny_values(point)
        known = {hit.spot for hit in (self.hits if is_tiny else self._ordinary_hits())}
        if (new := [spot for spot in spots if spot not in known]) and self.fails_plainly(point):
            kept = [hit for hit in self.hits if hit.spot not in new]
            self.hits = [*kept, *(Hit(point, spot, is_tiny) for spot in new)][: self._wanted_hits]
            self.deadline = self.deadline if is_tiny else min(self.deadline, self._deadline_after_a_hit)
        elif new or not spots:
            self.unconfirmed += 1
        return True

    def fails_plainly(self, point: Point) -> bool:
        return self.probed.call(point).outcome in (CallOutcome.FAILED, CallOutcome.SUSPECT)

    def faults_at(self, point: Point) -> list[Spot | None]:
        """Return the ops that may be to blame if the call fails, and nothing if it does not."""
        outcome, spots = self._made_bad_values(point)
        new: list[Spot | None] = [spot for spot in spots if spot not in self._harmless]
        if outcome is CallOutcome.FAILED:
            return new or [None]
        return new if outcome is CallOutcome.SUSPECT else []

    def _made_bad_values(self, point: Point) -> tuple[CallOutcome, list[Spot]]:
        meter = FaultMeter(self.probed.user_code, self.probed.state.outside, self.deadline)
        outcome = self.probed.call(point, meter).outcome
        is_explained = not self._harmless.issuperset(meter.from_finite) and outcome is not CallOutcome.FINITE
        return outcome, [*meter.from_finite, *(() if is_explained else meter.from_infinite)]
