"""What the dataset can add to a finding: which samples were in the batch, and what spoiled them."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from typing import Any

from torch import Tensor

from whynan.results.finding import Finding
from whynan.session.inquiry import Inquiry
from whynan.session.settings import Settings
from whynan.torch_internals.dispatch import untraced
from whynan.torch_internals.samplers import Drawn
from whynan.watching import batches
from whynan.watching.checks import bad_mask
from whynan.watching.failure import Failure
from whynan.watching.snapshot import RandomState

MAX_INDICES = 16


def with_indices_noted(finding: Finding, indices: list[Any] | None) -> Finding:
    """Say which batch failed, where no row of it stands out."""
    if not indices or finding.samples or finding.divergence or finding.origin is None:
        return finding
    listed = ", ".join(map(str, indices[:MAX_INDICES]))
    more = f" and {len(indices) - MAX_INDICES:,} more" if len(indices) > MAX_INDICES else ""
    noun = "index" if len(indices) == 1 else "indices"
    return finding.noted(f"The batch was made of dataset {noun} {listed}{more}.")


def traced_to_data_set(finding: Finding, failure: Failure, settings: Settings) -> Finding:
    """For a batch that arrived bad, load its samples again under the tracer.

    That runs the dataset's code in this process, so it is for a run that is about to stop.
    """
    if finding.origin is not None or finding.cause != "bad-input":
        return finding
    for label, each in zip(batches.labels(len(failure.passes)), failure.passes, strict=True):
        for name, tensor in batches.tensors_in(each.batch):
            if isinstance(each.indices, Drawn) and finding.headline.startswith(f"{name}{label} already held"):
                found = _load_again(each.indices, tensor, failure.step, settings)
                return finding if found is None else _joined(found, finding, name + label)
    return finding


def _load_again(indices: Drawn, spoiled: Tensor, step: int, settings: Settings) -> Finding | None:
    """The origin in the dataset's code, if the same rows come out bad again."""
    random, wanted = RandomState(()), bad_mask(spoiled).cpu()
    try:
        with contextlib.suppress(Exception), Inquiry(replace(settings, capsule=None), step=step) as inquiry:
            twin = _twin(indices.load(), wanted)
            if twin is None:
                return None
            inquiry.check(twin, "check", "the batch")
            return inquiry.findings[0] if inquiry.findings[0].origin else None
    finally:
        random.restore()
    return None


def _twin(batch: Any, wanted: Tensor) -> Tensor | None:
    """Random flips and crops move the bad elements within a sample, so only the rows are compared."""
    with untraced():
        rows = _bad_rows(wanted)
        tensors = [tensor for _, tensor in batches.tensors_in(batch) if tensor.shape == wanted.shape]
        return next((tensor for tensor in tensors if _bad_rows(bad_mask(tensor)) == rows), None)


def _bad_rows(bad: Tensor) -> list[bool]:
    return bad.reshape(len(bad), -1).any(1).tolist() if bad.dim() else []


def _joined(found: Finding, seen: Finding, name: str) -> Finding:
    note = f"{name} reached the step like this. Loading its samples again, traced, showed the origin."
    return replace(
        found,
        rank=seen.rank,
        samples=seen.samples,
        symptom=seen.symptom,
        spread=seen.spread,
        notes=(*found.notes, note, *seen.notes),
        capsule=seen.capsule,
    )
