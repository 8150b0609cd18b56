"""Finding the line of a dataset that made a batch bad, by loading its samples again under the tracer."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

from torch import Tensor

from whynan import faults
from whynan.results.finding import Finding
from whynan.session.options import Options
from whynan.session.session import Session
from whynan.session.tracing import TracedBlock
from whynan.symptoms import policy
from whynan.torch_internals.dispatch import untraced
from whynan.torch_internals.samplers import BatchIndices
from whynan.values import bad_mask, floats
from whynan.watching.batch_copies import inputs_of, named_tensors
from whynan.watching.snapshot import RandomState
from whynan.watching.step import Failure


def traced_to_dataset(finding: Finding, failure: Failure, options: Options) -> Finding:
    """Return the finding with its origin, if it is of a batch that arrived bad and comes out so again.

    This runs the dataset's code in the training process, so it is only for a run that is about to stop.
    """
    given = next((each for each in inputs_of(failure.micro_batches) if each.subject == finding.subject), None)
    if given is None or not isinstance(given.indices, BatchIndices):
        return finding
    if (found := _load_again(given.indices, given.tensor, failure.step, options)) is None:
        return finding
    name = given.subject.name
    note = f"{name} reached the step like this. Loading its samples again, traced, showed the origin."
    return replace(
        found,
        rank=finding.rank,
        samples=finding.samples,
        symptom=finding.symptom,
        spread=finding.spread,
        notes=(*found.notes, note, *finding.notes),
        capsule=finding.capsule,
    )


def _load_again(indices: BatchIndices, bad: Tensor, step: int, options: Options) -> Finding | None:
    random, session = RandomState(()), Session(replace(options, capsule=None), step=step, is_quiet=True)
    try:
        # The dataset is the user's, and may raise anything when it is used out of turn.
        if indices.random is not None:
            indices.random.restore()
        with faults.suppress(Exception), TracedBlock(session) as block:
            if (reloaded := _counterpart(indices.load(), bad)) is not None:
                block.detector.check(reloaded, functools.partial(policy.of_check, reloaded))
                return session.findings[0] if session.findings[0].origin else None
    finally:
        random.restore()
    return None


def _counterpart(batch: Any, bad: Tensor) -> Tensor | None:
    """Return the tensor of a reloaded batch that has the shape of `bad`, and is bad in the same rows.

    Only rows are compared, since random flips and crops move the elements within a sample.
    """
    with untraced():
        candidates = (tensor for _, tensor in named_tensors(batch) if tensor.shape == bad.shape)
        return next((tensor for tensor in candidates if _bad_rows(tensor) == _bad_rows(bad)), None)


def _bad_rows(tensor: Tensor) -> list[bool] | None:
    if (values := floats(tensor)) is None:
        return None
    return bad_mask(values.data).reshape(len(values) if values.dim() else 1, -1).any(1).tolist()
