"""Turning a pickle's stand-ins into dicts, lists, numbers and stored tensors."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from whynan.checkpoints.stand_ins import SavedStorage, StandIn
from whynan.checkpoints.stored import (
    DTYPES,
    Extent,
    PickledModule,
    StateDict,
    StoredTensor,
    Unreadable,
    dense,
)

# The other storage classes are called after an alias of their dtype, as FloatStorage is after torch.float.
STORAGE_DTYPES = {
    "byte": "uint8",
    "untyped": "uint8",
    "char": "int8",
    "complexfloat": "complex64",
    "complexdouble": "complex128",
}
MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")


def storage_dtype(storage: SavedStorage) -> torch.dtype:
    name = _last_name(storage.arguments[0]).removesuffix("Storage").lower()
    return dtype_named(STORAGE_DTYPES.get(name, name))


def dtype_named(name: str) -> torch.dtype:
    if name not in DTYPES:
        raise Unreadable(f"it holds the dtype {name}, which this version of torch does not have")
    return DTYPES[name]


def _last_name(stand_in: StandIn | type[StandIn]) -> str:
    return stand_in.named.rpartition(".")[2]


class Rebuilder:
    """Rebuilds one pickle. `extents` says where the storage with each key is."""

    def __init__(self, extents: Mapping[str, Extent]) -> None:
        self._extents = extents
        self._done: dict[int, tuple[Any, Any]] = {}  # It keeps each original alive, so no id is reused.

    def rebuild(self, value: Any) -> Any:
        if not isinstance(value, StandIn | dict | list | tuple | set | frozenset):
            return value
        if id(value) in self._done:
            return self._done[id(value)][1]
        if isinstance(value, dict):
            return self._fill(value, {}, value)
        if not isinstance(value, StandIn):
            elements: list[Any] = self._remember(value, [])
            elements.extend(map(self.rebuild, value))
            return elements
        known = self._from_torch(value) or self._from_numpy(value)
        return self._from_object(value) if known is None else self._remember(value, known)

    def _remember(self, original: Any, result: Any) -> Any:
        self._done[id(original)] = original, result
        return result

    def _fill(self, original: Any, result: dict[Any, Any], entries: Mapping[Any, Any]) -> dict[Any, Any]:
        self._remember(original, result)  # This comes first, because an entry may refer back to it.
        for key, value in entries.items():
            # A whole optimizer keys its state by the parameters themselves.
            tensor = self._from_torch(key) if isinstance(key, StandIn) else None
            result[tensor if isinstance(tensor, StoredTensor) else key] = self.rebuild(value)
        return result

    def _from_torch(self, call: StandIn) -> Any:
        """Return what one of torch's own rebuilding functions would, or None for any other call."""
        if isinstance(call, SavedStorage):
            extent, dtype = self._extents[call.arguments[1]], storage_dtype(call)
            return dense(extent, dtype, (extent.length // dtype.itemsize,))
        if not call.named.startswith("torch."):
            return None
        match _last_name(call), call.arguments:
            case "_rebuild_tensor_v3", (storage, offset, shape, strides, _, _, named, *_):
                return self._view(storage, dtype_named(_last_name(named)), offset, shape, strides)
            case "_rebuild_tensor" | "_rebuild_tensor_v2", (storage, offset, shape, strides, *_):
                return self._view(storage, storage_dtype(storage), offset, shape, strides)
            case "_rebuild_parameter" | "_rebuild_parameter_with_state", (data, requires_grad, *_):
                tensor = self.rebuild(data)
                is_tensor = isinstance(tensor, StoredTensor)
                return replace(tensor, is_parameter=bool(requires_grad)) if is_tensor else tensor
            case "_rebuild_device_tensor_from_cpu_tensor" | "_rebuild_device_tensor_from_numpy", (data, *_):
                return self.rebuild(data)
            case "_rebuild_meta_tensor_no_storage", (named, shape, *_):
                return StoredTensor(dtype_named(_last_name(named)), tuple(self.rebuild(shape)), ())
            case "_rebuild_sparse_tensor", (_, parts):
                return _sparse(self.rebuild(parts))
            case "_rebuild_from_type" | "_rebuild_from_type_v2", (function, _, arguments, state):
                if _last_name(function) != "_rebuild_wrapper_subclass":
                    return self.rebuild(function(*arguments))
                inner = _attributes(state)  # A wrapper's values are in its attributes.
                return self.rebuild(inner.get("_local_tensor", inner))
            case "Size", (sizes,):
                return list(sizes)
        return None

    def _view(self, storage: StandIn, dtype: torch.dtype, offset: int, shape: Any, strides: Any) -> Any:
        _, key, _, _, *legacy = storage.arguments
        if legacy and legacy[0]:  # Before torch 0.4, a storage could be a view of another.
            offset += legacy[0][1]
        return dense(self._extents[key], dtype, tuple(self.rebuild(shape)), tuple(strides), offset)

    def _from_numpy(self, call: StandIn) -> Any:
        """Return a NumPy scalar as a number and an array as a tensor, or None for anything else."""
        if not call.named.startswith("numpy."):
            return None
        match _last_name(call), call.arguments, call.state:
            case "scalar", (dtype, content), _:
                array = _array(dtype, content)
                return None if array is None else array.item()
            case ("_reconstruct", _, (_, shape, dtype, order, content)) | (
                "_frombuffer",
                (content, dtype, shape, order),
                _,
            ):
                array = _array(dtype, content)
                if array is None:
                    return None
                content = array.reshape(shape, order="F" if order in (True, "F") else "C").tobytes()
                return dense(Extent(content, 0, len(content)), DTYPES[array.dtype.name], tuple(shape))
        return None

    def _from_object(self, value: StandIn) -> dict[Any, Any]:
        """Return a dict of all that an object of an unknown class was made from."""
        attributes = _attributes(value.state)
        if all(name in attributes for name in MODULE_MEMBERS):
            members: dict[str, Any] = {}
            for name in MODULE_MEMBERS:
                held = attributes.pop(name)
                members.update(_entries(held) if isinstance(held, StandIn) else held)
            return self._fill(value, PickledModule(), attributes | members)
        if value.named == "collections.OrderedDict":
            return self._fill(value, StateDict() if "_metadata" in attributes else {}, _entries(value))
        positional = dict(enumerate((*value.arguments, *value.elements)))
        return self._fill(value, {}, _merged(value.entries, attributes, positional))


def _merged(*sources: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return the entries of all `sources`. Where two have one key for different values, both are kept."""
    merged: dict[Any, Any] = {}
    for source in sources:
        for key, value in source.items():
            while key in merged and merged[key] is not value:
                key = f"_{key}"
            merged[key] = value
    return merged


def _entries(ordered_dict: StandIn) -> dict[Any, Any]:
    """Python 2 pickled an OrderedDict's entries as its argument."""
    return dict(*ordered_dict.arguments) | ordered_dict.entries


def _attributes(state: Any) -> dict[Any, Any]:
    match state:
        case None:
            return {}
        case dict():
            return dict(state)
        case (dict() | None as attributes, dict() as slots):
            return {**(attributes or {}), **slots}
    return {"state": state}


def _sparse(parts: list[Any]) -> StoredTensor:
    """Return a sparse tensor's entries under its shape. In every layout they follow its indices."""
    values = [part for part in parts if isinstance(part, StoredTensor)][-1]
    shape = next(part for part in parts if isinstance(part, list))
    return StoredTensor(values.dtype, tuple(shape), tuple(replace(p, corner=None) for p in values.pieces))


def _array(dtype: StandIn, content: Any) -> np.ndarray[Any, Any] | None:
    """Return the numbers that NumPy pickled as `content`, or None if they are not numbers that torch has."""
    code = dtype.arguments[0] if dtype.arguments else None
    if not isinstance(code, str) or not re.fullmatch(r"b1|[iu][1248]|f[248]|c8|c16", code):
        return None
    if isinstance(content, StandIn):  # Protocol 2 spells bytes as a call that encodes a string.
        content = content.arguments[0] if content.arguments else b""
    if isinstance(content, str):
        content = content.encode("latin1")
    return np.frombuffer(content, np.dtype(code).newbyteorder(dtype.state[1])).astype(code)
