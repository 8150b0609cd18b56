"""Computed values that leave torch for Python or NumPy and come back. Nothing is seen in between."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from whynan.graph.sites import Site, place_of
from whynan.results.finding import BadValue
from whynan.tracing.origins import Flow

MAX_ESCAPES = 32
_ONLY_SHOWS = re.compile(r"""\b(print|info|debug|add_scalars?|set_postfix|format)\(|\bf["']|\.log\(["'{]""")


class Escape(NamedTuple):
    flow: Flow
    site: Site
    shape: tuple[int, ...]
    bad_elements: int


def returning(
    escapes: Iterable[Escape],
    site: Site,
    value: BadValue,
    shape: tuple[int, ...],
    count: int,
    is_mask_like: bool,
) -> Flow | None:
    """The flow of the latest escape that could have become the `count` times `value` that enter at `site`."""
    for escape in reversed(tuple(escapes)):
        # Arithmetic can make anything of an infinity, and only NaN of a NaN.
        follows = escape.flow.value == value or (escape.flow.value != BadValue.NAN and not is_mask_like)
        is_same = (escape.flow.value, escape.bad_elements) == (value, count) and math.prod(escape.shape) > 1
        is_recent = site.step <= escape.site.step + 1 and site.op.name != "set"  # a file may be any file
        if (is_same or (follows and is_recent)) and _fits(escape.shape, shape):
            place = place_of(escape.site)
            if not (place and _ONLY_SHOWS.search(place.source)):
                return escape.flow._replace(value=value)
    return None


def _fits(left: tuple[int, ...], back: tuple[int, ...]) -> bool:
    """A number comes back alone or in a list; an array reduced to a number, or with a dimension it had."""
    if math.prod(left) == 1:
        return len(back) <= 1 or math.prod(back) == 1
    return math.prod(back) in (1, math.prod(left)) or bool(set(left) & set(back) - {1})
