"""The CPU's equivalents of kernels that only an accelerator has, or has only in a narrow type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from whynan.graph.calls import Call
from whynan.ops.traits import op_for

aten = torch.ops.aten
_Form = tuple[Any, tuple[Any, ...], dict[str, Any]]
"""An operator and its arguments. Its results are the first results of the kernel that it stands for."""
_RNN_MODES = ("rnn_relu", "rnn_tanh", "lstm", "gru")


def portable_call(call: Call) -> Call:
    """Return a call that computes the same on the CPU, from the same tensors. Most calls are that already."""
    translate = _FORMS.get(call.op.schema.name)
    if (form := translate and translate(call)) is None:
        return call
    operator, args, kwargs = form
    return Call(call.site._replace(op=op_for(operator)), args, kwargs, None)


def _batch_norm(call: Call) -> _Form:
    return aten.native_batch_norm.default, tuple(call.named().values()), {}


def _rms_norm(call: Call) -> _Form:
    return aten.rms_norm.default, tuple(call.named().values()), {}


def _attention(call: Call) -> _Form:
    args = tuple(map(call.get, ("query", "key", "value", "dropout_p", "is_causal")))
    kwargs = {"attn_mask": call.get("attn_bias", call.get("attn_mask")), "scale": call.get("scale")}
    return aten._scaled_dot_product_flash_attention_for_cpu.default, args, kwargs


def _softmax(call: Call) -> _Form | None:
    if not call.get("half_to_float"):
        return None
    operator = getattr(aten, call.op.spec.name).int
    return operator, (call.get("self"), call.get("dim"), torch.float32), {}


def _rnn(call: Call) -> _Form:
    packet, state = getattr(aten, name := _RNN_MODES[call.get("mode")]), call.get("hx")
    state = [state, call.get("cx")] if name == "lstm" else state
    has_biases = call.get("weight_stride0") >= 4
    settings = (
        call.get("weight"),
        has_biases,
        *map(call.get, ("num_layers", "dropout", "train", "bidirectional")),
    )
    if sizes := call.get("batch_sizes"):
        return packet.data, (call.get("input"), torch.tensor(sizes, device="cpu"), state, *settings), {}
    return packet.input, (call.get("input"), state, *settings, call.get("batch_first")), {}


_FORMS: dict[str, Callable[[Call], _Form | None]] = {
    "cudnn_batch_norm": _batch_norm,
    "miopen_batch_norm": _batch_norm,
    "_fused_rms_norm": _rms_norm,
    "_scaled_dot_product_flash_attention": _attention,
    "_scaled_dot_product_efficient_attention": _attention,
    "_scaled_dot_product_cudnn_attention": _attention,
    "_scaled_dot_product_attention_math_for_mps": _attention,
    "_softmax": _softmax,
    "_log_softmax": _softmax,
    "_cudnn_rnn": _rnn,
    "miopen_rnn": _rnn,
}
