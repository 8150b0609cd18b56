"""Aten operators by name, and what their schemas say."""

from __future__ import annotations

import re
from typing import Any

import torch

Operator = torch._ops.OpOverload[..., Any]


def find_aten(name: str) -> Operator | None:
    """Return the overload that a name such as "div.Tensor" or "sqrt.default" stands for."""
    match = re.fullmatch(r"(_?[a-z]\w*)\.([A-Za-z]\w*)", name, re.ASCII)
    packet = getattr(torch.ops.aten, match[1], None) if match else None
    if match and isinstance(packet, torch._ops.OpOverloadPacket) and match[2] in packet.overloads():
        overload: Operator = getattr(packet, match[2])
        return overload
    return None


def writes(operator: Operator) -> bool:
    """Return whether the schema declares a write to any argument."""
    return bool(operator._schema.is_mutable)


def result_count(operator: Operator) -> int:
    return len(operator._schema.returns)


def out_of_place(operator: Operator) -> Operator | None:
    """Return the out-of-place form of `operator`, if it has one: div.Tensor for div_.Tensor."""
    if operator.__name__ == "native_batch_norm.default":  # it writes statistics without declaring so
        return find_aten("_native_batch_norm_legit_functional.default")
    base, _, overload = operator.__name__.partition(".")
    if not base.endswith("_"):
        return None
    if base == "pow_":  # its overloads are named differently
        overload = f"Tensor_{overload}"
    return find_aten(f"{base[:-1]}.{overload}")


def enum_arguments(operator: Operator) -> list[str]:
    """Return the arguments that take a dtype, a layout or a memory format.

    Torch accepts any integer for one of these, and does not check it.
    """
    kinds = ("ScalarType", "Layout", "MemoryFormat")
    types = {each.name: str(getattr(each, "real_type", "")) for each in operator._schema.arguments}
    return [name for name, text in types.items() if any(kind in text for kind in kinds)]
