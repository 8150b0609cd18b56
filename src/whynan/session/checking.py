"""`whynan.check`: declaring that a tensor must be finite."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from whynan.errors import NonFiniteError
from whynan.frames import place_at
from whynan.results.finding import Finding, Fix, Symptom
from whynan.tracing.batches import tensors_in
from whynan.tracing.hooks.active import active_mode
from whynan.tracing.tracer import describe
from whynan.values import all_finite


def check(*tensors: Any) -> None:
    """Treat any NaN or Inf in these tensors, or in lists and dicts of them, as a failure.

    Under `trace` or `whynan run` it is traced to its origin. Otherwise a `NonFiniteError` says
    only that it is there.
    """
    for given in tensors:
        found = list(_tensors(given, set()))
        if not found and not isinstance(given, list | tuple | dict):
            raise TypeError(
                f"whynan.check takes tensors, or lists and dicts of them, not {type(given).__name__}"
            )
        for tensor in found:
            _check(tensor)


def _tensors(given: Any, seen: set[int]) -> Iterator[Tensor]:
    """Lists and dicts are searched to any depth, since a tensor that is passed over would count as finite."""
    if not isinstance(given, list | tuple | dict):
        yield from tensors_in(given, most=None)
    elif id(given) not in seen:
        seen.add(id(given))
        for item in given.values() if isinstance(given, dict) else given:
            yield from _tensors(item, seen)


def _check(tensor: Tensor) -> None:
    subject = "a tensor given to whynan.check"
    if mode := active_mode():
        mode.tracer.check(mode, tensor, "check", subject)
    elif not all_finite([tensor]):
        caller = sys._getframe(2)
        symptom = Symptom("check", describe(subject, tensor), place_at(caller.f_code, caller.f_lasti))
        advice = Fix("Run this under `whynan run` or `with whynan.trace():` to find the origin.")
        raise NonFiniteError(Finding(headline="a checked tensor is not finite", symptom=symptom, fix=advice))
