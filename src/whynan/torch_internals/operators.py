"""Aten operators by name, and what their schemas say."""

from __future__ import annotations

import re
from typing import Any

import torch

Operator = torch._ops.OpOverload[..., Any]


def find_aten(name: str) -> Operator | None:
    """The overload that a name such as "div.Tensor" or "sqrt.default" stands for."""
    match = re.fullmatch(r"(_?[a-z]\w*)\.([A-Za-z]\w*)", name, re.ASCII)
    packet = getattr(torch.ops.aten, match[1], None) if match else None
    if match and isinstance(packet, torch._ops.OpOverloadPacket) and match[2] in packet.overloads():
        overload: Operator = getattr(packet, match[2])
        return overload
    return None


def writes(operator: Operator) -> bool:
    return bool(operator._schema.is_mutable)


def out_of_place(operator: Operator) -> Operator | None:
    """The op that returns what `operator` writes into its first argument: div.Tensor for div_.Tensor."""
    if not writes(operator):
        return operator
    base, _, overload = operator.__name__.partition(".")
    if not base.endswith("_"):
        return None
    if base == "pow_":  # its overloads are named differently
        overload = f"Tensor_{overload}"
    return find_aten(f"{base[:-1]}.{overload}")


def enum_arguments(operator: Operator) -> list[str]:
    """Those that take a dtype, a layout or a memory format. Torch takes any integer for one, unchecked."""
    kinds = ("ScalarType", "Layout", "MemoryFormat")
    types = {each.name: str(getattr(each, "real_type", "")) for each in operator._schema.arguments}
    return [name for name, text in types.items() if any(kind in text for kind in kinds)]


def named_arguments(operator: Operator, args: Any, kwargs: Any) -> dict[str, Any]:
    """A call's arguments by their names in the schema, with its defaults filled in."""
    parameters = operator._schema.arguments
    named = {parameter.name: parameter.default_value for parameter in parameters}
    return {**named, **dict(zip(named, args, strict=False)), **kwargs}
