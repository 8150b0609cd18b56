"""A mapping that holds its keys weakly, for keys that die in every step."""

from __future__ import annotations

import functools
import operator
import weakref
from typing import Generic, TypeVar

_K = TypeVar("_K")
_V = TypeVar("_V")


class WeakMap(Generic[_K, _V]):
    """Like `WeakKeyDictionary`, but keyed by identity, and running no Python code when it or a key dies.

    Python discards an exception that is raised in a finalizer or in a weak reference's callback. That of a
    signal handler would be lost if the signal came during one.
    """

    def __init__(self) -> None:
        self.entries: dict[int, tuple[_V, weakref.ReferenceType[_K]]] = {}
        """Hot code may test this for emptiness, which takes no Python call."""

    def __bool__(self) -> bool:
        return bool(self.entries)

    def __contains__(self, key: _K) -> bool:
        return id(key) in self.entries

    def __setitem__(self, key: _K, value: _V) -> None:
        self.entries[id(key)] = value, weakref.ref(key, functools.partial(self.entries.pop, id(key)))

    def __getitem__(self, key: _K) -> _V:
        return self.entries[id(key)][0]

    def get(self, key: _K) -> _V | None:
        entry = self.entries.get(id(key))
        return None if entry is None else entry[0]

    def items(self) -> list[tuple[_K, _V]]:
        entries = list(self.entries.values())
        return [(key, value) for value, reference in entries if (key := reference()) is not None]

    def live_keys(self) -> list[_K]:
        return [key for key, _ in self.items()]

    def discard(self, key: _K) -> None:
        self.entries.pop(id(key), None)

    # The callbacks refer to the dict that holds them. This clears it to break the cycle, in C alone.
    __del__ = property(operator.attrgetter("entries.clear"))
