"""Ops that allocate, fill, cast, view or move values without computing new ones."""

from __future__ import annotations

from dataclasses import replace

from whynan.ops.spec import OpSpec, rows_like

_MOVE = OpSpec("", moves=True)
_SELECT = replace(_MOVE, selects=True)
_SCATTER = replace(_SELECT, scatters=True)
_FILL = OpSpec("", ignores_self=True)
_CAST = OpSpec("", casts=True, pointwise=True, total=True, multiplies=True)
_RESHAPE = OpSpec("", keeps_range=True, picks=True)

ROWS = [
    *rows_like(
        replace(_FILL, allocates=True),
        "empty empty_like empty_strided empty_permuted new_empty new_empty_strided",
    ),
    *rows_like(OpSpec("", resizes=True), "resize resize_as"),
    OpSpec("tensor", kernels=("lift_fresh", "lift_fresh_copy"), runs_as=("_to_copy",), brings_in=True),
    OpSpec("as_tensor", runs_as=("_to_copy",)),
    OpSpec("from_file", brings_in=True),
    replace(_FILL, name="set", brings_in=True),
    *rows_like(
        _FILL,
        "zeros_like ones_like rand_like randn_like randint_like new_zeros new_ones "
        "uniform random cauchy exponential geometric log_normal",
    ),
    OpSpec("normal", ignores_self_in_place=True),
    OpSpec("bernoulli", ignores_self_in_place=True, asserts_values=True),
    *rows_like(OpSpec("", asserts_values=True), "multinomial poisson"),
    replace(_FILL, name="zero", discards=True),
    replace(_FILL, name="fill", moves=True, discards=True),
    *rows_like(replace(_FILL, moves=True), "full_like new_full"),
    replace(_MOVE, name="scalar_tensor", total=True),
    replace(
        _CAST,
        name="_to_copy",
        shown_as="cast",
        noun="a cast",
        rescales=True,
        combines_tests=True,
        transfers=True,
    ),
    replace(_MOVE, name="_pin_memory", transfers=True),
    replace(_CAST, name="copy", noun="an assignment", ignores_self=True, discards=True),
    *rows_like(OpSpec("", shown_as="cast", noun="a cast"), "to half float double bfloat16 type type_as"),
    replace(_SCATTER, name="index_put", kernels=("_index_put_impl",), noun="an indexed assignment"),
    replace(_SCATTER, name="masked_fill", keeps_range=True),
    *rows_like(_SCATTER, "index_copy index_fill scatter masked_scatter put"),
    replace(_SELECT, name="index", kernels=("_unsafe_index",), noun="indexing"),
    replace(_SELECT, name="gather", keeps_range=True, picks=True),
    *rows_like(replace(_SELECT, picks=True), "index_select masked_select"),
    *rows_like(_SELECT, "where take tril triu embedding slice_scatter select_scatter diagonal_scatter"),
    *rows_like(replace(_MOVE, combines_tests=True), "cat stack"),
    replace(_MOVE, name="clone", rescales=True, keeps_finite=True),
    *rows_like(replace(_MOVE, keeps_finite=True), "slice_backward select_backward"),
    *rows_like(
        _MOVE,
        "full flip roll repeat rot90 diag_embed block_diag im2col pixel_shuffle pixel_unshuffle "
        "constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d "
        "replication_pad1d replication_pad2d replication_pad3d diagonal_backward",
    ),
    OpSpec("slice", noun="a slice", slices=True),
    OpSpec("select", noun="indexing", slices=True),
    OpSpec("diagonal", slices=True, keeps_range=True),
    replace(_RESHAPE, name="view", self_contained=True),
    *rows_like(_RESHAPE, "reshape squeeze unsqueeze flatten"),
    *rows_like(OpSpec("", keeps_range=True), "transpose diag"),
    *rows_like(OpSpec("", self_contained=True), "t detach"),
]
