"""How each operator treats values: what it reads, what it writes, and whether it only moves them."""

from __future__ import annotations

from typing import Any

import torch

from whynan.torch_internals.schemas import Schema, direct_call, schema_of


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ALLOCATES = names("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
RESIZES = names("resize resize_as")
BRINGS_IN = names("lift_fresh lift_fresh_copy set from_file")
IGNORES_SELF = ALLOCATES | names(
    """zeros_like ones_like full_like rand_like randn_like randint_like new_zeros new_ones new_full
    copy fill zero set uniform random cauchy exponential geometric log_normal"""
)
SCATTERS = names("index_put _index_put_impl index_copy index_fill scatter masked_scatter masked_fill put")
SELECTS = SCATTERS | names(
    """where index _unsafe_index index_select masked_select gather take tril triu embedding
    slice_scatter select_scatter diagonal_scatter"""
)
MOVES = SELECTS | names(
    """cat stack clone flip roll repeat rot90 diag_embed block_diag im2col pixel_shuffle pixel_unshuffle
    constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d slice_backward select_backward diagonal_backward _pin_memory
    full full_like new_full fill scalar_tensor"""
)
SLICES = names("slice select diagonal")
CASTS = names("_to_copy copy")
UNTAGGED_POINTWISE = CASTS | names(
    """native_dropout floor_divide complex polar _prelu_kernel hardswish gelu log_sigmoid_forward
    hardtanh leaky_relu elu softplus silu mish _amp_foreach_non_finite_check_and_unscale"""
)
# In place, these give a cause that is plain without the operand they destroy, so it is not copied.
ACCUMULATES = names("add sub mul lerp addcmul addcdiv addmm baddbmm index_add scatter_add")
CANNOT_GO_BAD = names(
    "relu clamp clamp_min clamp_max hardtanh leaky_relu sigmoid tanh abs neg maximum minimum"
)
KEEPS_FINITE = names(
    "neg clone sigmoid_backward tanh_backward threshold_backward slice_backward select_backward"
)
# These run one kernel that makes no lazily conjugated, negated or zero tensor of its own.
SELF_CONTAINED = names("add sub mul neg sigmoid sigmoid_backward tanh relu sum t view detach mm addmm")
# Beside their result these return workspace for the backward pass, where Inf and garbage are normal.
WORKSPACE_MAKERS = (
    "_ctc_loss",
    "_scaled_dot_product",
    "log_sigmoid_forward",
    "_flash_",
    "_efficient_attention",
)
WORKSPACE_ARGUMENTS = names("log_alpha logsumexp buffer")


class Op:
    """One operator's traits, worked out once."""

    def __init__(self, func: Any, schema: Schema) -> None:
        self.func = func
        self.run = direct_call(func)
        self.schema = schema
        self.name = name = schema.name.removeprefix("_foreach_").removesuffix("_")
        self.in_place = schema.name.endswith("_") and bool(schema.written)
        self.per_tensor = "_foreach_" in schema.name or (name.startswith("_fused_") and self.in_place)
        self.is_view = (schema.is_view or schema.changes_only_metadata or name == "_unsafe_view") and (
            name not in BRINGS_IN
        )
        self.only_views = self.is_view and not (schema.is_composite or schema.written)
        self.keeps_finite = name in KEEPS_FINITE
        self.may_redispatch = schema.name not in SELF_CONTAINED
        self.moves = name in MOVES and not self.per_tensor
        self.pointwise = not self.moves and (
            schema.is_pointwise
            or name in UNTAGGED_POINTWISE
            or (self.per_tensor and name not in ("norm", "max", "powsum", "mm"))
            or ((self.in_place or bool(schema.outs)) and _is_tagged_pointwise(name))
        )
        self.first_result_only = name.startswith(WORKSPACE_MAKERS) and not name.endswith("backward")
        ignores_self = name in IGNORES_SELF or (self.in_place and name in ("normal", "bernoulli"))
        self.unread = frozenset([*schema.outs, *WORKSPACE_ARGUMENTS, *(["self"] if ignores_self else [])])
        self.is_plain = not (
            schema.written
            or schema.has_tensor_lists
            or schema.is_composite
            or schema.is_collective
            or self.is_view
            or name in ALLOCATES | BRINGS_IN
        )

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments that were given, by name."""
        arguments = self.schema.arguments or map(str, range(len(args)))
        return dict(zip(arguments, args, strict=False), **kwargs)

    def __repr__(self) -> str:
        return f"Op({self.schema.name})"


def _is_tagged_pointwise(name: str) -> bool:
    """In-place and `out=` forms often lack the tag that their functional form has."""
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return any(torch.Tag.pointwise in overload.tags for overload in overloads)


BY_ID: dict[int, Op] = {}
"""Keyed on `id(func)`, since operators hash slowly. Each Op keeps its func alive."""


def op_for(func: Any) -> Op:
    return BY_ID.get(id(func)) or BY_ID.setdefault(id(func), Op(func, schema_of(func)))


def pseudo_op(name: str) -> Op:
    """Stands for something that is no operator: a custom Function, or a call of `backward`."""
    return Op(None, Schema(name))
