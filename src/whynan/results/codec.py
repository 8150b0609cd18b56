"""Frozen dataclasses to and from strict JSON data, checked against their annotations."""

from __future__ import annotations

import dataclasses
import functools
import math
import types
import typing
from typing import Any, Literal, TypeVar

T = TypeVar("T")
NON_FINITE = ("nan", "inf", "-inf")


class FormatError(ValueError):
    """A saved file is not what it should be. The message names the cause."""


def encode(value: Any) -> Any:
    """Return `value` as JSON data. Strict JSON has no NaN or Inf, so those floats become strings."""
    if dataclasses.is_dataclass(value):
        return {field.name: encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, tuple | list):
        return [encode(item) for item in value]
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


def decode(kind: type[T], data: Any, where: str) -> T:
    """Return the `kind` that `data` encodes, or raise a `FormatError` that calls the data `where`.

    Unknown keys are ignored, and absent ones take their defaults.
    """
    try:
        return typing.cast(T, _decode_value(kind, data, where))
    except RecursionError:
        raise FormatError(f"{where} is nested too deeply") from None


def _decode_value(kind: Any, data: Any, where: str) -> Any:
    container, parts = typing.get_origin(kind), typing.get_args(kind)
    if container in (types.UnionType, typing.Union):
        (present,) = (part for part in parts if part is not type(None))
        return None if data is None else _decode_value(present, data, where)
    if container is Literal:
        if data not in parts:
            raise FormatError(f"{where} should be one of {', '.join(parts)}")
        return data
    if container is tuple:
        items = _expect(list, data, where)
        return tuple(_decode_value(parts[0], item, f"{where}[{index}]") for index, item in enumerate(items))
    if container is dict:
        entries = _expect(dict, data, where).items()
        return {key: _decode_value(parts[1], item, f"{where}[{key[:40]!r}]") for key, item in entries}
    if dataclasses.is_dataclass(kind):
        return _decode_record(kind, _expect(dict, data, where), where)
    if kind is float and (data in NON_FINITE or (type(data) is int and abs(data) < 1e308)):
        return float(data)
    return _expect(kind, data, where)


def _decode_record(kind: Any, data: dict[str, Any], where: str) -> Any:
    values = {}
    for field in dataclasses.fields(kind):
        if field.name in data:
            values[field.name] = _decode_value(
                _hints(kind)[field.name], data[field.name], f"{where}.{field.name}"
            )
        elif field.default is field.default_factory is dataclasses.MISSING:
            raise FormatError(f"{where} has no {field.name!r}")
    return kind(**values)


@functools.cache
def _hints(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def _expect(kind: type, data: Any, where: str) -> Any:
    if type(data) is not kind:
        raise FormatError(f"{where} should be {kind.__name__}, not {type(data).__name__}")
    if isinstance(data, int) and abs(data) >= 2**63:
        raise FormatError(f"{where} is out of range")
    return data
