"""Why a divergence began: the evidence in the history, what it rules out, and what to do."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, field

from whynan.diagnosis.divergence.cases import LARGE_UPDATE, Case
from whynan.diagnosis.divergence.wording import at, times
from whynan.reports.figures import figure
from whynan.results.history import spoken

LEAP = 100.0
LARGE_INPUT = 20.0
LARGE_LOSS = 1e4


@dataclass
class Reasons:
    evidence: list[str] = field(default_factory=list)
    ruled_out: list[str] = field(default_factory=list)
    cures: list[str] = field(default_factory=list)
    """For faults that a lower rate would at best put off."""
    options: list[str] = field(default_factory=list)
    """Clauses for what would do in place of a lower rate."""
    leapt: bool = False


def reasons_for(case: Case) -> Reasons:
    found = Reasons()
    for question in (_weights, _resets, _settings, _bound, _leap, _updates, _schedule, _clipping, _scales):
        question(case, found)
    return found


def advice(case: Case, found: Reasons) -> str:
    if found.cures:
        return " ".join(found.cures)
    text = ", or ".join([*found.options, f"lower the learning rate{at(case.optimizer.created)}"])
    if rate := case.rate_at_onset():
        text += f": it was {figure(rate)} when the growth began, so try {figure(rate / rate_divisor(case))}"
    else:
        text += f", by a factor of {figure(rate_divisor(case))} to begin with"
    if case.optimizer.by_hand:
        text += ". Check too that the update subtracts the gradient"
    return f"{text[0].upper()}{text[1:]}."


def rate_divisor(case: Case) -> float:
    """A power of ten that should bring the learning rate well below where it diverges."""
    # A rate f times too high makes a quadratic loss grow about f ** 2 times a step. Deeper models
    # soon grow much faster than that, and there the size of the first bad update says more.
    by_growth = math.sqrt(min(max(case.growths[0].rate, 1), 1e4))
    by_update = next((share for step, share in case.update_shares().items() if step >= case.onset), 0)
    return 10.0 ** math.ceil(math.log10(4 * max(by_growth, min(by_update, 1e12))))


def _weights(case: Case, found: Reasons) -> None:
    if case.layer is None:
        found.evidence.append("No layer's weights grew with it, so the growth is not in the model's weights.")
        found.cures.append(
            "Look for a value that is carried from step to step and grows: a hidden state, a running "
            "total, or the data itself."
        )
        return
    multiples = case.weight_multiples()
    points, optimizer = multiples[case.layer], case.optimizer
    step, multiple = case.doubling()
    lead = f"The weights of {spoken(case.layer)}"
    if len(case.history.optimizers) > 1 and (place := optimizer.created or optimizer.stepped):
        lead += f" under {optimizer.kind}{at(place)}"
    lead += " led: they" * (len(multiples) > 1)
    later = f", and {times(points[-1][1])} by step {points[-1][0]}" if points[-1][1] > 2 * multiple else ""
    found.evidence.append(f"{lead} had grown {times(multiple)} by step {step}{later}.")


def _resets(case: Case, found: Reasons) -> None:
    optimizer = case.optimizer
    stale, checks, missed = optimizer.never_reset, optimizer.resets_checked, optimizer.resets_missed
    if not stale:
        if checks and not missed:
            found.ruled_out.append("A missing zero_grad: the gradients were reset.")
        return
    everywhere = len(stale) >= len(case.history.by_layer("gradient", case.index))
    which = "" if everywhere else f" of {', '.join(map(spoken, stale[:3]))}{' and others' * (len(stale) > 3)}"
    found.evidence.append(
        f"In {'all' if missed == checks else f'{missed} of the'} {checks} steps checked, "
        f"the last step's gradients{which} were still there at backward."
    )
    reset = "Set the gradients to None" if optimizer.by_hand else "Call the optimizer's zero_grad()"
    found.cures.append(f"{reset} before the first backward pass of each step.")


def _settings(case: Case, found: Reasons) -> None:
    optimizer = case.optimizer
    if case.layer is None:
        return
    if (momentum := optimizer.momentum or 0) >= 1:
        found.evidence.append(f"With momentum {momentum:g}, old gradients never fade.")
        found.cures.append(f"Keep the momentum below 1{at(optimizer.created)}; 0.9 is usual.")
    decay = (optimizer.weight_decay or 0) * (case.rate_at_onset() or 0)
    if decay > 2 and optimizer.kind in ("SGD", "AdamW"):  # the others rescale it with the gradient
        found.evidence.append(
            f"A weight decay of {optimizer.weight_decay:g} multiplies the weights by {1 - decay:.3g} a step."
        )
        found.options.append("lower the weight decay")


def _bound(case: Case, found: Reasons) -> None:
    if case.loss_fell:
        found.evidence.append("The loss fell all the while, so the optimizer was doing what it was asked.")
        found.cures.append(
            "The loss has no lower bound: check its sign, check that a likelihood is given "
            "log-probabilities, or constrain what lets it fall."
        )


def _leap(case: Case, found: Reasons) -> None:
    """Whether it began with a leap of the loss that neither the last update nor the rate accounts for."""
    before, after = case.onset, case.onset + 1
    losses, rates = case.points("loss"), case.points("lr")
    shares = [share for step, share in case.update_shares().items() if step <= before]
    settled = before > 0 and shares and shares[-1] < LARGE_UPDATE
    steady = rates.get(before, 0) <= 2 * rates.get(before - 1, math.inf)
    if settled and steady and abs(losses.get(after, 0)) > LEAP * abs(losses.get(before, math.inf)):
        found.leapt = True
        found.evidence.append(
            f"It began with a leap of the loss from {figure(losses[before])} to {figure(losses[after])} "
            f"at step {after}, as after an outlier in the batch."
        )
        found.cures.append(f"Look at the batch of step {after}, and clip the gradient's norm.")


def _updates(case: Case, found: Reasons) -> None:
    shares = case.update_shares(case.layer).items() if case.layer is not None else ()
    if large := [(step, share) for step, share in shares if step >= case.onset and share >= LARGE_UPDATE]:
        step, share = next((point for point in large[:4] if point[1] >= 0.5), large[0])
        size = f"{times(share)} as large as" if share >= 1.1 else f"{share:.0%} of the size of"
        momentum = f" and momentum {case.optimizer.momentum:g}" if case.optimizer.momentum else ""
        rate = case.points("lr").get(step)
        setting = f" ({case.optimizer.kind}, with rate {figure(rate)}{momentum})" if rate else ""
        found.evidence.append(f"The update of step {step} was {size} those weights{setting}.")


def _schedule(case: Case, found: Reasons) -> None:
    earlier = [rate for step, rate in case.points("lr").items() if step < case.onset]
    rate = case.rate_at_onset()
    if earlier and rate and rate > 1.5 * min(earlier) and rate >= max(earlier[-8:]) and case.layer:
        found.evidence.append(f"The learning rate had risen from {figure(min(earlier))} to {figure(rate)}.")
        found.options.append("stop the schedule's rise sooner")


def _clipping(case: Case, found: Reasons) -> None:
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
        found.evidence.append(f"The gradient's norm was clipped to {figure(ceiling)}, in vain: {why}.")


def _scales(case: Case, found: Reasons) -> None:
    """The size of the inputs, and that of the targets as the first loss shows it."""
    inputs = case.points("input")
    during = [size for step, size in inputs.items() if step >= case.onset]
    usual = statistics.median_low(list(inputs.values())[:8]) if during else 0
    if usual and max(during) > 10 * usual:
        found.evidence.append(f"The model's input grew too, from {figure(usual)} to {figure(max(during))}.")
    elif usual > LARGE_INPUT:
        found.evidence.append(f"The inputs reach {figure(usual)}, and large inputs need a small rate.")
        found.options.append("normalise the inputs")
    elif usual and not found.leapt:
        found.ruled_out.append(f"Outsize inputs: none exceeded {figure(max(during))} in the steps sampled.")
    if case.onset == 0 and (first := case.points("loss").get(0, 0)) > LARGE_LOSS:
        found.evidence.append(
            f"The loss was {figure(first)} before any update, as with unscaled data or a summed loss."
        )
        if usual <= LARGE_INPUT:
            found.options.append("scale the targets or the loss down")
