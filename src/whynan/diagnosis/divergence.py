"""Recognising an overflow as the end of a divergence, and saying from the history why it began."""

from __future__ import annotations

import dataclasses
import itertools
import math
import statistics
from dataclasses import dataclass, field

from whynan.recording.growth import (
    BEYOND_ANY_TARGET,
    Growth,
    after_learning,
    find_growth,
    is_learning,
    leader,
    weight_growth,
)
from whynan.reports.figures import figure
from whynan.reports.terminal import short_path
from whynan.results.finding import Divergence, Finding, Fix, Place, Related
from whynan.results.history import History, OptimizerRecord, Quantity, Series, spoken

GROWING: tuple[Quantity, ...] = ("loss", "activation", "gradient", "weight")
EXPONENTIALS = ("exp", "expm1", "exp2", "cosh", "sinh")
LARGE_UPDATE = 0.1
"""An update's size, as a share of its weights, from which it is evidence. Sound training stays near 0.001."""
LEAP = 100.0
LARGE_INPUT = 100.0
LONG = 10
"""Rises that make growth a divergence even if the weights took no part."""


def reconsider(finding: Finding, history: History) -> Finding:
    """The finding as a divergence if it is an overflow that ended a long growth; otherwise as it was.

    So is a finding of unknown cause, after growth that nothing could survive. One with another
    cause keeps it, and gains a note of the growth.
    """
    if finding.cause == "divergence":
        return finding
    if finding.step == 0 and any(optimizer.by_hand for optimizer in history.optimizers):
        # The tracer counts optimizers' steps, and there were none.
        counted = reconsider(dataclasses.replace(finding, step=history.steps), history)
        return counted if counted.divergence else finding
    history = _until(history, finding.step)
    cases = [case for index in range(len(history.optimizers)) if (case := _examine(history, index, finding))]
    if not cases:
        return _with_recent_leap(finding, history) if finding.cause == "overflow" else finding
    case = min(cases, key=lambda case: (case.layer is None, not case.optimizer.never_reset, case.onset))
    if finding.cause is None and max(growth.peak for growth in case.growths) >= BEYOND_ANY_TARGET:
        if finding.origin is None:
            note = f"No line is named, because {finding.headline}."
            finding = dataclasses.replace(finding, notes=(note, *finding.notes))
    elif finding.cause != "overflow":
        note = f"The run was already diverging: {_climb(case.growths[0])}."
        return dataclasses.replace(finding, notes=(*finding.notes, note))
    return _as_divergence(finding, case)


def _with_recent_leap(finding: Finding, history: History) -> Finding:
    """One outsize update can wreck the weights within a step or two, too few to call it growth."""
    now = history.steps if finding.step is None else finding.step
    for series in history.series:
        points = [(step, value) for step, value in series.points() if step < now and math.isfinite(value)]
        if series.quantity != "loss" or len(points) < 2 or points[-1][0] < now - len(history.optimizers):
            continue
        for (_, before), (step, after) in itertools.pairwise(points[-3:]):
            if min(abs(after), abs(points[-1][1])) > LEAP * max(abs(before), 1):
                note = (
                    f"The loss had leapt from {figure(before)} to {figure(after)} at step {step}. "
                    "The trouble began there or before: look at that step's batch, and at the learning rate."
                )
                return dataclasses.replace(finding, notes=(*finding.notes, note))
    for index in range(len(history.optimizers)):
        updates, weights = history.whole("update", index), history.whole("weight", index)
        sizes = dict(weights.points()) if weights else {}
        for step, size in updates.points() if updates else ():
            if step >= now - 3 and 0 < sizes.get(step, 0) < size < math.inf:
                note = (
                    f"The update of step {step} was {_times(size / sizes[step])} as large as the weights, "
                    "so the learning rate may be too high."
                )
                return dataclasses.replace(finding, notes=(*finding.notes, note))
    return finding


@dataclass
class _Case:
    """One optimizer's part of a history that ends in growth, and what has been made of it so far."""

    history: History
    index: int
    growths: list[Growth]
    onset: int
    layer: str | None
    leapt: bool = False
    evidence: list[str] = field(default_factory=list)
    ruled_out: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)

    @property
    def optimizer(self) -> OptimizerRecord:
        return self.history.optimizers[self.index]

    def points(self, quantity: Quantity, since: int = 0) -> dict[int, float]:
        series = self.history.whole(quantity, self.index)
        return {s: v for s, v in (series.points() if series else ()) if s >= since and math.isfinite(v)}

    def rate_at_onset(self) -> float | None:
        return next(iter(self.points("lr", self.onset).values()), None)


def _until(history: History, last: int | None) -> History:
    def cut(series: Series) -> Series:
        count = sum(last is None or step <= last for step in series.steps)
        return dataclasses.replace(series, steps=series.steps[:count], values=series.values[:count])

    return dataclasses.replace(history, series=tuple(map(cut, history.series)))


def _examine(history: History, index: int, finding: Finding) -> _Case | None:
    wholes = [series for quantity in GROWING if (series := history.whole(quantity, index)) and series.steps]
    now = history.steps if finding.step is None else finding.step
    if not wholes or max(series.steps[-1] for series in wholes) < now - 32:
        return None  # an optimizer of some earlier run
    # exp overflows at 89 (at 11 in float16), which a modest change of the weights can reach.
    exponential = finding.origin is not None and finding.origin.op.rstrip("_") in EXPONENTIALS
    in_half = finding.elements is not None and finding.elements.dtype == "float16"
    # What starts near zero may rise a thousandfold in good health.
    growths = [growth for series in wholes if (growth := find_growth(series)) and growth.peak > 1000]
    if not growths and not exponential:
        growths = _brief_growths(wholes, in_half)
    if not growths:
        return None
    growths = [after_learning(growth, history.whole("loss", index)) for growth in growths]
    if len(growths) > 1 and _ran_ahead(growths[1], growths[0]):
        growths[:2] = growths[1], growths[0]
    onset = growths[0].onset
    if (
        is_learning(history.whole("loss", index), onset)
        and not in_half
        and growths[0].peak < BEYOND_ANY_TARGET
    ):
        return None
    multiples = weight_growth(history.by_layer("weight", index), onset)
    if leader(multiples, 10.0 if exponential else 2.0):
        return _Case(history, index, growths, onset, leader(multiples, 2.0))
    if not exponential and max(growth.rises for growth in growths) >= LONG:
        return _Case(history, index, growths, onset, None)
    return None


def _brief_growths(wholes: list[Series], in_half: bool) -> list[Growth]:
    """Those that ran out of range too soon to become long."""
    if in_half:
        growths = [find_growth(series, least_factor=30) for series in wholes if series.quantity == "loss"]
        return [growth for growth in growths if growth and growth.peak > 100]
    # Unscaled data can take a loss from its start to the end of float32 in two steps.
    growths = [find_growth(series, least_rises=1) for series in wholes]
    return [growth for growth in growths if growth and growth.peak > BEYOND_ANY_TARGET]


def _ran_ahead(growth: Growth, loss: Growth) -> bool:
    """A classifier's loss can hold still for a while as its logits run away. Long before, they just learn."""
    lead = loss.onset - growth.steps[1]
    return growth.series.quantity == "activation" and 0 < lead <= max(loss.steps[-1] - loss.onset, 16)


def _as_divergence(finding: Finding, case: _Case) -> Finding:
    for question in (_weights, _resets, _momentum, _bound, _leap, _updates, _schedule, _clipping, _inputs):
        question(case)
    growth, optimizer = case.growths[0], case.optimizer
    related = []
    if optimizer.never_reset and optimizer.backward:
        text = "each backward pass adds to the gradients of all the steps before it"
        related.append(Related(**optimizer.backward.span(), role="never-reset", text=text))
    if optimizer.never_reset:
        headline = f"the gradients are never reset, and training diverged from step {case.onset}"
    else:
        headline = f"training diverged from step {case.onset} until it overflowed"
    where = "This line is only where the range ran out. " if finding.origin else ""
    climb = _climb(growth)
    return dataclasses.replace(
        finding,
        cause="divergence",
        headline=headline,
        explanation=f"{where}{climb[0].upper()}{climb[1:]}, on average {_times(growth.rate)} per step.",
        divergence=Divergence(
            onset=case.onset,
            layer=case.layer,
            rate=growth.rate,
            evidence=tuple(case.evidence),
            ruled_out=tuple(case.ruled_out),
        ),
        related=tuple(related),
        fix=Fix(" ".join(case.advice or [_lower_the_rate(case)])),
        # These tell of the last op alone: no sample is to blame, and float64 would only overflow later.
        samples=None,
        float64_avoids=None,
    )


def _climb(growth: Growth) -> str:
    signed = dict(growth.series.points())
    first, last = growth.onset, growth.steps[-1]
    name = growth.series.name
    return (
        f"{name} went from {figure(signed[first])} at step {first} to {figure(signed[last])} at step {last}"
    )


def _times(factor: float) -> str:
    return f"{figure(factor)} times" if factor >= 1.1 else f"{100 * (factor - 1):.2g}%"


def _at(place: Place | None) -> str:
    return f" ({short_path(place.file)}:{place.line})" if place else ""


def _lower_the_rate(case: _Case) -> str:
    rate = case.rate_at_onset()
    if not rate:
        return f"Lower the learning rate{_at(case.optimizer.created)}."
    return (
        f"Lower the learning rate{_at(case.optimizer.created)}: it was {figure(rate)} when the growth "
        f"began, so try {figure(rate / 10)}."
    )


def _weights(case: _Case) -> None:
    multiples = weight_growth(case.history.by_layer("weight", case.index), case.onset)
    if case.layer is None:
        case.evidence.append("No layer's weights grew with it, so the growth is not in the model's weights.")
        case.advice.append(
            "Look for a value that is carried from step to step and grows: a hidden state, a running "
            "total, or the data itself."
        )
        return
    points = multiples[case.layer]
    step, multiple = next(point for point in points if point[1] >= 2)
    lead = f"The weights of {spoken(case.layer)}{' led: they' * (len(multiples) > 1)}"
    later = f", and {_times(points[-1][1])} by step {points[-1][0]}" if points[-1][1] > 2 * multiple else ""
    case.evidence.append(f"{lead} had grown {_times(multiple)} by step {step}{later}.")


def _resets(case: _Case) -> None:
    stale, checks = case.optimizer.never_reset, case.optimizer.resets_checked
    if not stale:
        if checks:
            case.ruled_out.append("A missing zero_grad: the gradients were reset.")
        return
    everywhere = len(stale) >= len(case.history.by_layer("gradient", case.index))
    which = "" if everywhere else f" of {', '.join(map(spoken, stale[:3]))}{' and others' * (len(stale) > 3)}"
    case.evidence.append(
        f"In all {checks} steps checked, the last step's gradients{which} were still there at backward."
    )
    reset = "Set the gradients to None" if case.optimizer.by_hand else "Call the optimizer's zero_grad()"
    case.advice.append(f"{reset} before the first backward pass of each step.")


def _momentum(case: _Case) -> None:
    if case.layer is not None and (momentum := case.optimizer.momentum or 0) >= 1:
        case.evidence.append(f"With momentum {momentum:g}, old gradients never fade.")
        case.advice.append(f"Keep the momentum below 1{_at(case.optimizer.created)}; 0.9 is usual.")


def _bound(case: _Case) -> None:
    losses = list(case.points("loss", case.onset).values())[-4:]
    if any(growth.series.quantity == "loss" for growth in case.growths) and max(losses, default=0) < 0:
        case.evidence.append("The loss fell all the while, so the optimizer was doing what it was asked.")
        case.advice.append("The loss has no lower bound: check its sign, or constrain what lets it fall.")


def _leap(case: _Case) -> None:
    """Whether it began with a leap of the loss that neither the last update nor the rate accounts for."""
    before, after = case.onset, case.onset + 1
    losses, rates, weights = case.points("loss"), case.points("lr"), case.points("weight")
    shares = [
        size / weights[s] for s, size in case.points("update").items() if s <= before and weights.get(s)
    ]
    settled = before > 0 and shares and shares[-1] < LARGE_UPDATE
    steady = rates.get(before, 0) <= 2 * rates.get(before - 1, math.inf)
    if settled and steady and abs(losses.get(after, 0)) > LEAP * abs(losses.get(before, math.inf)):
        case.leapt = True
        case.evidence.append(
            f"It began with a leap of the loss from {figure(losses[before])} to {figure(losses[after])} "
            f"at step {after}, as after an outlier in the batch."
        )
        case.advice.append(f"Look at the batch of step {after}, and clip the gradient's norm.")


def _updates(case: _Case) -> None:
    weights = {s.layer: dict(s.points()) for s in case.history.by_layer("weight", case.index)}
    shares = [
        (step, update / weights[series.layer][step])
        for series in case.history.by_layer("update", case.index)
        if series.layer == case.layer
        for step, update in series.points()
        if step >= case.onset and math.isfinite(update) and weights.get(series.layer, {}).get(step)
    ]
    large = [(step, share) for step, share in shares if share >= LARGE_UPDATE]
    if large:
        step, share = next((point for point in large[:4] if point[1] >= 0.5), large[0])
        size = f"{_times(share)} as large as" if share >= 1.1 else f"{share:.0%} of the size of"
        momentum = f" and momentum {case.optimizer.momentum:g}" if case.optimizer.momentum else ""
        rate = case.points("lr").get(step)
        setting = f" ({case.optimizer.kind}, with rate {figure(rate)}{momentum})" if rate else ""
        case.evidence.append(f"The update of step {step} was {size} those weights{setting}.")


def _schedule(case: _Case) -> None:
    earlier = [rate for step, rate in case.points("lr").items() if step < case.onset]
    rate = case.rate_at_onset()
    if earlier and rate and rate > 1.5 * min(earlier) and rate >= max(earlier[-8:]) and case.layer:
        case.evidence.append(f"The learning rate had risen from {figure(min(earlier))} to {figure(rate)}.")
        if not case.advice:
            case.advice.append(f"Keep the learning rate's peak well below {figure(rate)}.")


def _clipping(case: _Case) -> None:
    """Clipping by norm shows as a total that stays at one value."""
    sizes = list(case.points("gradient", case.onset).values())
    ceiling = max(sizes, default=0)
    if ceiling and sum(size > 0.999 * ceiling for size in sizes) >= max(3, len(sizes) / 2):
        adaptive = case.optimizer.kind not in ("SGD", "ASGD")
        why = (
            f"{case.optimizer.kind}'s steps need not shrink with the gradient"
            if adaptive
            else "the weights went on growing by steps of that length"
        )
        case.evidence.append(f"The gradient's norm was clipped to {figure(ceiling)}, in vain: {why}.")


def _inputs(case: _Case) -> None:
    inputs = case.points("input")
    during = [size for step, size in inputs.items() if step >= case.onset]
    if len(during) < 2 or not (usual := statistics.median_low(list(inputs.values())[:8])):
        return
    if max(during) > 10 * usual:
        case.evidence.append(f"The model's input grew too, from {figure(usual)} to {figure(max(during))}.")
    elif usual > LARGE_INPUT:
        case.evidence.append(f"The inputs reach {figure(usual)}, and large inputs need a small rate.")
        case.advice.append("Normalise the inputs, or lower the learning rate.")
    elif not case.leapt:
        case.ruled_out.append(f"Outsize data: no input exceeded {figure(max(during))} in the steps sampled.")
