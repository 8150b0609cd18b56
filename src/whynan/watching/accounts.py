"""Findings for a failure that no replay explains. They say what was seen, and invent no origin."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from whynan.diagnosis.divergence import reconsider
from whynan.diagnosis.wording import dtype_name
from whynan.recording.layers import parameters_of
from whynan.reports.terminal import describe_samples
from whynan.results.finding import Cause, Elements, Finding, Fix, Operand, OriginPlace, Samples
from whynan.results.history import History
from whynan.torch_internals.measuring import local_values
from whynan.tracing.batches import guilty_samples
from whynan.tracing.origins import Batch
from whynan.watching import batches
from whynan.watching.checks import bad_mask, kind_of_bad, spoiled_mask
from whynan.watching.failure import Failure, Pass
from whynan.watching.parts import Parts
from whynan.watching.sightings import listing

DENOMINATORS = ("exp_avg_sq", "square_avg", "sum", "exp_inf")
"""The states that torch's adaptive optimizers add `eps` to, and then divide by."""


def in_context(finding: Finding, failure: Failure) -> Finding:
    """A replay's finding, with what only the watcher knows: the batch, and what could not be rewound."""
    if failure.symptom.kind == "scale":
        finding = dataclasses.replace(finding, symptom=failure.symptom)
    if failure.updated:
        note = "An update had already gone ahead in this step, so the replay began from the weights after it."
        finding = finding.noted(note)
    if finding.origin is not None:
        return finding
    for name, tensor, indices in _inputs(failure.passes):
        if finding.headline.startswith(f"{name} already held"):
            return dataclasses.replace(
                finding,
                cause="bad-input",
                samples=_samples(bad_mask(tensor), indices),
                explanation="It came in with the batch, so no line of the step is to blame.",
                fix=Fix("Look at where it is loaded or computed. `whynan run` traces that too."),
            )
    if " already held " not in finding.headline:
        return finding
    explanation = "It was there before the step began, so no line of the step is to blame."
    advice = "Run under `whynan run`, which sees it made."
    if finding.headline.startswith("the weight "):
        explanation = "It was there before the first watched step, so training did not make it."
        advice = f"Look at how the weight is initialised or loaded. {advice}"
    elif not finding.headline.startswith("the buffer "):
        explanation = (
            "It was there when the replay began, so whynan blames no line of the step. If the step writes "
            "this tensor, as it would a recurrent state, the failed run may have left it there."
        )
        advice += " A tensor that is a buffer, or an argument of a guarded function, is rewound too."
    return dataclasses.replace(finding, explanation=explanation, fix=Fix(advice))


def _inputs(passes: Sequence[Pass]) -> Iterator[tuple[str, Tensor, list[Any] | None]]:
    for label, each in zip(batches.labels(len(passes)), passes, strict=True):
        for name, tensor in batches.tensors_in(each.batch):
            yield name + label, tensor, each.indices


def _samples(bad: Tensor, indices: list[Any] | None) -> Samples | None:
    if not bad.dim():
        return None
    known = indices is not None and len(indices) == len(bad)
    return guilty_samples(bad, Batch(len(bad), tuple(map(str, indices or ())) if known else ()))


def not_reproduced(failure: Failure, history: History) -> Finding:
    suspects = [
        "state outside the snapshot (a step counter, a carried tensor, a torch.Generator, gradients kept "
        "from earlier steps)",
        "a nondeterministic kernel",
        "faulty hardware",
    ]
    if failure.updated:
        suspects.insert(0, "an update that had already gone ahead in this step")
    finding = Finding(
        headline="the step failed, and did not fail again when it was replayed",
        step=failure.step,
        symptom=failure.symptom,
        explanation="With the same batch, weights, buffers and random state, the replay stayed finite. "
        f"So the failure depends on something else: {', '.join(suspects[:-1])}, or {suspects[-1]}.",
        fix=Fix(
            "Run under whynan.trace(), which needs no replay. If it fails at a different step each time, "
            "try torch.use_deterministic_algorithms(True), and another machine."
        ),
    )
    return reconsider(finding, history)


def only_compiled(failure: Failure) -> Finding:
    return Finding(
        headline="only the compiled code fails: the same step is finite when run eagerly",
        step=failure.step,
        symptom=failure.symptom,
        explanation="The step ran code made by torch.compile. Its eager replay, with the same batch, "
        "weights, buffers and random state, stayed finite. Compiled kernels fuse and reorder arithmetic, so "
        "they round and overflow differently. They also draw other random numbers, so a fault that depends "
        "on dropout or on state outside the snapshot would look the same.",
        fix=Fix(
            'Compile with backend="aot_eager", then with backend="eager", to find the stage that fails, and '
            "keep the part at fault out of compilation with torch.compiler.disable."
        ),
    )


def not_replayed(failure: Failure, reason: str, history: History) -> Finding:
    advice = "Put the step in a function under @whynan.guard, or run the script under `whynan run`."
    if failure.is_solitary and (failure.error or failure.obstacle):
        advice = "Run the script under `whynan run`, which needs no replay."
    elif failure.error is None and failure.optimizer is not None:
        advice += " If the loop breaks on a bad loss, let it go on: the update is vetoed anyway."
    finding = Finding(
        headline="the step failed, and could not be replayed",
        step=failure.step,
        symptom=failure.symptom,
        explanation=f"{reason}. So the origin is unknown.",
        fix=Fix(advice),
        notes=tuple(bad_inputs(failure.passes)),
    )
    return reconsider(finding, history)


def bad_inputs(passes: Sequence[Pass]) -> Iterator[str]:
    for name, tensor, indices in _inputs(passes):
        if (bad := spoiled_mask(tensor)).any():
            where = f", in {describe_samples(samples)}" if (samples := _samples(bad, indices)) else ""
            yield f"{name} already held {kind_of_bad([tensor])}{where}."


def spoiled_weight(failure: Failure, parts: Parts, history: History) -> Finding:
    """Explain a weight that went bad after its gradient had passed the check."""
    name = failure.spoiled[0]
    weight = parts.weights()[name]
    values, bad = local_values(weight), spoiled_mask(weight)
    index = tuple(bad.nonzero()[0].tolist())
    state = {key: local_values(value)[index].item() for key, value in parts.state_of(weight).items()}
    optimizer = next((o for o in parts.optimizers if any(p is weight for p in parameters_of(o))), None)
    others = [f"It is in {listing(failure.spoiled[1:])} too."] if failure.spoiled[1:] else []
    finding = Finding(
        headline=f"the weight {name} already held {kind_of_bad([weight])} when the step began",
        step=failure.step,
        symptom=failure.symptom,
        elements=Elements(
            count=int(bad.sum()),
            shape=tuple(values.shape),
            dtype=dtype_name(values.dtype),
            index=index,
            result=f"{values[index].item():.4g}".replace("nan", "NaN"),
            operands=tuple(
                Operand(key, f"{value:.4g}".replace("nan", "NaN")) for key, value in state.items()
            ),
        ),
        explanation="It was finite when watching began, and so was every gradient since. Either an "
        "update made this value, or other code that writes to the weight did.",
        fix=Fix("Run under whynan.trace(), which sees the write itself."),
        notes=(
            *others,
            "Bad weights cannot be skipped, since whynan keeps no copy of them. Go back to a checkpoint.",
        ),
    )
    if optimizer is None or (verdict := _optimizer_fault(optimizer, weight, state)) is None:
        return reconsider(finding, history)
    cause, explanation, advice = verdict
    kind = type(optimizer).__name__
    records = [record for record in history.optimizers if record.kind == kind]
    place = records[0].stepped if len(records) == 1 else None
    earliest, latest = _when_spoiled(history)
    when = [f"The update may have been any from step {earliest} to {latest}."] if earliest < latest else []
    finding = dataclasses.replace(
        finding,
        headline=f"{kind} itself wrote {kind_of_bad([weight])} to {name}, from finite gradients",
        cause=cause,
        phase="optimizer",
        step=latest,
        notes=(*when, *finding.notes),
        origin=OriginPlace(op=f"{kind}.step", **place.span()) if place else None,
        explanation=explanation,
        fix=Fix(advice),
    )
    return reconsider(finding, history)


def _when_spoiled(history: History) -> tuple[int, int]:
    """The first and last steps whose update can be to blame. A bad weight may lie unused for long."""
    points = [p for series in history.series if series.quantity == "weight" for p in series.points()]
    found = min((step for step, size in points if not math.isfinite(size)), default=history.steps)
    return max((step for step, _ in points if step < found), default=0), max(found - 1, 0)


def _optimizer_fault(
    optimizer: Optimizer, weight: Tensor, state: dict[str, Any]
) -> tuple[Cause, str, str] | None:
    """What the optimizer's state shows of its last update, at one bad element."""
    group = next(group for group in optimizer.param_groups if any(p is weight for p in group["params"]))
    dtype = dtype_name(weight.dtype)
    eps = group.get("eps")
    zero = next((key for key in DENOMINATORS if state.get(key) == 0), None)
    if zero and isinstance(eps, int | float) and torch.tensor(eps, dtype=weight.dtype) == 0:
        rounding = f"eps = {eps:g} rounds to 0 in {dtype}" if eps else "eps is 0"
        return (
            "divide-by-zero",
            f"The update divides by eps plus the size of {zero}. Here {zero} is 0, and {rounding}.",
            "Keep the weights in float32 and use autocast, or raise eps to 1e-4."
            if weight.dtype == torch.float16
            else "Give the optimizer a positive eps.",
        )
    if overflowed := [key for key, value in state.items() if math.isinf(abs(value))]:
        return (
            "overflow",
            f"The gradient was finite, but the optimizer's {overflowed[0]} has overflowed {dtype}.",
            "Clip the gradients or lower the learning rate, and keep the weights in float32.",
        )
    if not math.isfinite(rate := float(group.get("lr") or 0)):
        return "bad-input", f"The learning rate is {rate}.", "Look at the schedule that sets it."
    return None
