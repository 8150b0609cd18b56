"""Recognising a computed value that left torch for Python or NumPy, and has come back.

Nothing is seen in between, so the match is a guess from the value, its shape and its timing.
"""

from __future__ import annotations

import math
import re
from collections import deque
from typing import NamedTuple

from whynan.graph.sites import Site, place_of
from whynan.results.finding import BadValue
from whynan.tracing.origins import Flow
from whynan.values import Index

MAX_DEPARTURES = 32
_ONLY_SHOWS = re.compile(r"""\b(print|info|debug|add_scalars?|set_postfix|format)\(|\bf["']|\.log\(["'{]""")


class _Departure(NamedTuple):
    flow: Flow
    site: Site
    shape: Index
    bad_elements: int


class RoundTrips:
    def __init__(self) -> None:
        self._departures: deque[_Departure] = deque(maxlen=MAX_DEPARTURES)

    def clear(self) -> None:
        self._departures.clear()

    def depart(self, flow: Flow, site: Site, shape: Index, bad_elements: int) -> None:
        self._departures.append(_Departure(flow, site, shape, bad_elements))

    def returning(
        self, site: Site, value: BadValue, shape: Index, count: int, is_mask_like: bool
    ) -> Flow | None:
        """Return the flow of the latest departure that could have become these `count` bad elements."""
        for left in reversed(tuple(self._departures)):
            # Arithmetic can make anything of an infinity, and only NaN of a NaN.
            follows = left.flow.value == value or (left.flow.value != BadValue.NAN and not is_mask_like)
            is_same = (left.flow.value, left.bad_elements) == (value, count) and math.prod(left.shape) > 1
            # `set_` is how torch.load brings a tensor in, and the file may be any file.
            is_recent = site.step <= left.site.step + 1 and site.op.name != "set"
            if (is_same or (follows and is_recent)) and _fits(left.shape, shape):
                place = place_of(left.site)
                if not (place and _ONLY_SHOWS.search(place.source)):
                    return left.flow._replace(value=value)
        return None


def _fits(left: tuple[int, ...], back: tuple[int, ...]) -> bool:
    """Return whether values of the shape `left` could come back with the shape `back`.

    A number comes back alone or in a list. An array comes back as a number, or keeps one of its dimensions.
    """
    if math.prod(left) == 1:
        return len(back) <= 1 or math.prod(back) == 1
    return math.prod(back) in (1, math.prod(left)) or bool(set(left) & set(back) - {1})
