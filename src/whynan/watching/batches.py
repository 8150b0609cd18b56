"""Keeping a batch of any structure as it was fetched, since a step may change it in place."""

from __future__ import annotations

import copy
import re
from collections import UserDict
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

MAX_BYTES = 256 << 20
MAX_ITEMS = 4096
MAX_DEPTH = 8
"""What lies beyond these limits is kept by reference, so that copying can never dominate a step."""

_PRIVATE_STEP = re.compile(r"\._\w+(?=[.\[])")
"""A graph's `batch['x']` is kept at `batch._store._mapping['x']`."""
_PLAIN = (int, float, bool, str, bytes, type(None))
_CONTAINERS = (dict, list, tuple)
_MACHINERY = (nn.Module, nn.Parameter, Optimizer, DataLoader, Dataset, ModuleType)


class Arguments(NamedTuple):
    """The batch of a guarded function."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    names: tuple[str, ...]
    """Of the positional parameters."""


def labels(count: int) -> list[str]:
    """What to add to a tensor's name to tell which of a step's batches it is in."""
    return [
        f" (batch {number} of {count} in the step)" if count > 1 else "" for number in range(1, count + 1)
    ]


def keep(batch: Any) -> Any:
    """A copy of the containers, tensors and arrays in `batch`. All else is shared with it."""
    copier = _Copier()
    if isinstance(batch, Arguments):  # one by one, so that the limits do not count this wrapping
        kwargs = {name: copier.copy(value, 0) for name, value in batch.kwargs.items()}
        return Arguments(tuple([copier.copy(value, 0) for value in batch.args]), kwargs, batch.names)
    return copier.copy(batch, 0)


def tensors_in(batch: Any) -> Iterator[tuple[str, Tensor]]:
    """Each tensor or numeric array in `batch`, by the expression that reaches it."""
    roots = _by_name(batch) if isinstance(batch, Arguments) else {"batch": batch}
    seen, taken = set(), set()
    for path, value in (found for name, root in roots.items() for found in _arrays_in(root, name, 0)):
        if id(value) in seen:
            continue
        seen.add(id(value))
        path = path if (public := _PRIVATE_STEP.sub("", path)) in taken else public
        taken.add(path)
        if isinstance(value, Tensor):
            yield path, value
        elif value.dtype.kind in "biufc" and value.dtype.char not in "gG" and value.dtype.isnative:
            yield path, torch.from_numpy(value.copy())


def as_data(value: Any, depth: int = 0) -> Any:
    """A batch as nested dicts and lists, without models, loaders and the objects that own them."""
    if isinstance(value, Arguments):
        return as_data(_by_name(value))
    if isinstance(value, Tensor | np.ndarray | np.generic) or type(value) in _PLAIN:
        return value
    if depth >= MAX_DEPTH or not _may_hold_data(value):
        return {"not_saved": type(value).__name__}
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        return [as_data(item, depth + 1) for item in value]
    is_mapping = isinstance(value, dict | UserDict)
    items = value.items() if is_mapping else ((path[1:], item) for path, item in _parts(value))
    return {key: as_data(item, depth + 1) for key, item in items}


def _by_name(batch: Arguments) -> dict[str, Any]:
    names = (*batch.names, *(f"args[{index}]" for index in range(len(batch.args))))
    return dict(zip(names, batch.args, strict=False)) | batch.kwargs


def _arrays_in(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Tensor | np.ndarray):
        yield name, value
    elif depth < MAX_DEPTH and _may_hold_data(value):
        for path, item in _parts(value):
            yield from _arrays_in(item, name + path, depth + 1)


def _parts(value: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(value, dict | UserDict):
        return ((f"[{key!r}]", item) for key, item in value.items())
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return ((f".{field}", item) for field, item in zip(value._fields, value, strict=True))
    if isinstance(value, list | tuple):
        return ((f"[{index}]", item) for index, item in enumerate(value))
    return ((f".{field}", item) for field, item in _fields(value).items())


def _fields(value: Any) -> dict[str, Any]:
    slots = getattr(type(value), "__slots__", ())
    named = {name: getattr(value, name) for name in slots if name[:2] != "__" and hasattr(value, name)}
    return {**getattr(value, "__dict__", {}), **named}


def _may_hold_data(value: Any) -> bool:
    if isinstance(value, _CONTAINERS):
        return len(value) <= MAX_ITEMS
    if type(value) in _PLAIN or isinstance(value, (*_MACHINERY, type)):
        return False
    # An object that owns a model or a loader is a trainer, such as the `self` of a guarded method.
    return not any(isinstance(field, _MACHINERY) for field in _fields(value).values())


class _Copier:
    def __init__(self) -> None:
        self._bytes_left = MAX_BYTES
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any, depth: int) -> Any:
        if type(value) in _PLAIN:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value  # what a cycle finds
            self._copies[id(value)] = self._make(value, depth + 1)
        return self._copies[id(value)]

    def _make(self, value: Any, depth: int) -> Any:
        if type(value) is Tensor or (isinstance(value, Tensor) and not isinstance(value, nn.Parameter)):
            if not self._afford(value.numel() * value.element_size()):
                return value
            return value.detach().clone().requires_grad_() if value.requires_grad else value.clone()
        if isinstance(value, np.ndarray):
            return value.copy(order="K") if self._afford(value.nbytes) else value
        if depth > MAX_DEPTH or len(self._copies) > MAX_ITEMS or not _may_hold_data(value):
            return value
        if isinstance(value, tuple):
            items = [self.copy(item, depth) for item in value]
            if hasattr(value, "_make"):
                return value._make(items)
            return tuple(items) if type(value) is tuple else value
        try:
            return self._copy_container(value, depth)
        except Exception:  # a frozen or uncopyable type is still good for a replay as it is
            return value

    def _copy_container(self, value: Any, depth: int) -> Any:
        if isinstance(value, dict | list):
            duplicate = copy.copy(value)
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if type(item) not in _PLAIN:
                    duplicate[key] = self.copy(item, depth)
            return duplicate
        # When a copy is freed, its finalizer would close what it shares with the original.
        if hasattr(type(value), "__del__") or not any(_arrays_in(value, "", depth - 1)):
            return value
        duplicate = copy.copy(value)
        if duplicate is not value:
            for name, field in _fields(value).items():
                object.__setattr__(duplicate, name, self.copy(field, depth))
        return duplicate

    def _afford(self, size: int) -> bool:
        if size > self._bytes_left:
            return False
        self._bytes_left -= size
        return True
