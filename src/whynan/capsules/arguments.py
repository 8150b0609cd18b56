"""An op's arguments as capsule data, and back as values or as Python source."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from whynan.capsules.format import SavedArgument
from whynan.results.codec import FormatError

CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


def encode_argument(value: Any, name_of: Callable[[Tensor], str]) -> SavedArgument:
    """Return an argument as data, with `name_of(tensor)` for each tensor."""
    match value:
        case None | torch.device():  # a capsule runs where its tensors are: on the CPU
            return SavedArgument()
        case Tensor():
            return SavedArgument(tensor=name_of(value))
        case bool():
            return SavedArgument(flag=value)
        case int():
            return SavedArgument(integer=value)
        case float():
            return SavedArgument(real=value)
        case complex():
            return SavedArgument(real=value.real, imaginary=value.imag)
        case str():
            return SavedArgument(text=value)
        case list() | tuple():
            return SavedArgument(items=tuple(encode_argument(item, name_of) for item in value))
    if isinstance(value, CONSTANTS):
        return SavedArgument(constant=str(value).removeprefix("torch."))
    raise FormatError(f"a capsule cannot hold a {type(value).__name__}")


def decode_argument(argument: SavedArgument, tensors: Mapping[str, Tensor]) -> Any:
    """Return an argument's value, taking any tensor from `tensors`."""
    if argument.tensor is not None:
        return tensor_named(argument.tensor, tensors)
    if argument.items is not None:
        return [decode_argument(item, tensors) for item in argument.items]
    if argument.constant is not None:
        constant = vars(torch).get(argument.constant)
        if not isinstance(constant, CONSTANTS):
            raise FormatError(f"{argument.constant!r} is not a dtype, a layout or a memory format")
        return constant
    if argument.imaginary is not None:
        return complex(argument.real or 0.0, argument.imaginary)
    scalars = (argument.flag, argument.integer, argument.real, argument.text)
    return next((scalar for scalar in scalars if scalar is not None), None)


def tensor_named(name: str, tensors: Mapping[str, Tensor]) -> Tensor:
    if name not in tensors:
        raise FormatError(f"it holds no tensor {name!r}")
    return tensors[name]


def argument_source(argument: SavedArgument) -> str:
    """Return an argument as Python source."""
    if argument.tensor is not None:
        return argument.tensor
    if argument.items is not None:
        return f"[{', '.join(map(argument_source, argument.items))}]"
    if argument.constant is not None:
        return f"torch.{argument.constant}"
    value = decode_argument(argument, {})
    if isinstance(value, complex):
        return f'complex("{value}")'
    return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else repr(value)
