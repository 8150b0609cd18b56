"""Unpickling that imports nothing and calls nothing that the pickle names."""

from __future__ import annotations

import pickle
from collections.abc import Iterable
from typing import IO, Any


class StandIn:
    """A record of what a pickle asked for. Each class or function that it names becomes a subclass."""

    named = ""
    """The dotted name of that class or function."""
    arguments: tuple[Any, ...]
    entries: dict[Any, Any]
    elements: list[Any]
    state: Any

    def __new__(cls, /, *arguments: Any, **keywords: Any) -> StandIn:
        self = super().__new__(cls)
        self.arguments, self.entries, self.elements, self.state = arguments, keywords, [], None
        return self

    def __call__(self, *arguments: Any) -> StandIn:
        return StandIn(*arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, element: Any) -> None:
        self.elements.append(element)

    def extend(self, elements: Iterable[Any]) -> None:
        self.elements.extend(elements)


class SavedStorage(StandIn):
    """A storage that torch saved outside the pickle. Its arguments are its class, key, device and size."""


# The unpickler in C allocates a table as long as the largest index in the file, which damage makes enormous.
class InertUnpickler(pickle._Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")
        self.storages: list[SavedStorage] = []

    def find_class(self, module: str, name: str) -> type[StandIn]:
        return type("StandIn", (StandIn,), {"named": f"{module}.{name}"})

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] == "module":  # The legacy format saves the source of a module's class beside it.
            return pid[1]
        self.storages.append(storage := SavedStorage(*pid[1:]))
        return storage
