"""Ops that only an accelerator has. They have CUDA's schemas and layouts, and plain arithmetic inside."""

import torch
from torch.nn import functional as F

from simulator import backend

aten = torch.ops.aten
KERNELS = []
_library = torch.library.Library("aten", "IMPL")


def register():
    for function in KERNELS:
        _library.impl(function.__name__, function, "PrivateUse1")


def kernel(function):
    KERNELS.append(function)
    return function


@kernel
def _efficientzerotensor(size, dtype=None, **options):
    return torch.zeros(size, dtype=dtype, device="sim")  # The CPU's has no memory to copy.


@kernel
def _thnn_fused_gru_cell(inputs, hiddens, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        inputs, hiddens = inputs + input_bias, hiddens + hidden_bias
    (input_reset, input_update, input_new), (reset, update, carried) = inputs.chunk(3, 1), hiddens.chunk(3, 1)
    reset, update = (input_reset + reset).sigmoid(), (input_update + update).sigmoid()
    new = (input_new + reset * carried).tanh()
    return new + update * (hidden - new), torch.cat([reset, update, new, hidden, carried], 1)


@kernel
def _thnn_fused_gru_cell_backward(gradient, workspace, has_bias):
    reset, update, new, hidden, carried = workspace.chunk(5, 1)
    of_update = gradient * (hidden - new) * (1 - update) * update
    of_new = gradient * (1 - update) * (1 - new * new)
    of_reset = of_new * carried * (1 - reset) * reset
    inputs = torch.cat([of_reset, of_update, of_new], 1)
    hiddens = torch.cat([of_reset, of_update, of_new * reset], 1)
    return (
        inputs,
        hiddens,
        gradient * update,
        *((inputs.sum(0), hiddens.sum(0)) if has_bias else (None, None)),
    )


@kernel
def _thnn_fused_lstm_cell(inputs, hiddens, cell, input_bias=None, hidden_bias=None):
    gates = inputs + hiddens + (0 if input_bias is None else input_bias + hidden_bias)
    admit, forget, new, emit = gates.chunk(4, 1)
    admit, forget, new, emit = admit.sigmoid(), forget.sigmoid(), new.tanh(), emit.sigmoid()
    cell = forget * cell + admit * new
    return emit * cell.tanh(), cell, torch.cat([admit, forget, new, emit], 1)


@kernel
def _thnn_fused_lstm_cell_backward_impl(of_hidden, of_cell, old_cell, cell, workspace, has_bias):
    if of_hidden is None and of_cell is None:
        return None, None, None
    (admit, forget, new, emit), squashed = workspace.chunk(4, 1), cell.tanh()
    of_hidden = torch.zeros_like(cell) if of_hidden is None else of_hidden
    of_cell = of_hidden * emit * (1 - squashed * squashed) + (0 if of_cell is None else of_cell)
    parts = [
        of_cell * new * admit * (1 - admit),
        of_cell * old_cell * forget * (1 - forget),
        of_cell * admit * (1 - new * new),
        of_hidden * squashed * emit * (1 - emit),
    ]
    gates = torch.cat(parts, 1)
    return gates, of_cell * forget, gates.sum(0) if has_bias else None


@kernel
def cudnn_batch_norm(batch, *arguments):
    """`nn.BatchNorm2d` picks this on CUDA only, so tests call `torch.cudnn_batch_norm`."""
    return *aten.native_batch_norm(batch, *arguments), batch.new_empty(0, dtype=torch.uint8)


@kernel
def _cudnn_rnn(steps, weights, stride, flat_weights, hidden, cell, mode, *settings):
    """One layer of a ReLU RNN, whose mode is 0, with no dropout. Tests call `torch._cudnn_rnn`."""
    assert mode == 0 and len(weights) == 4
    outputs, state = [], hidden[0]
    for step in steps:
        state = (F.linear(step, weights[0], weights[2]) + F.linear(state, weights[1], weights[3])).relu()
        outputs.append(state)
    reserve = steps.new_empty(0, dtype=torch.uint8)
    return torch.stack(outputs), state[None].clone(), steps.new_empty(0), reserve, steps.new_empty(0)


@kernel
def _scaled_dot_product_efficient_attention(
    query, key, value, bias, wants_log_sums, dropout_p=0.0, is_causal=False, *, scale=None
):
    attend = aten._scaled_dot_product_flash_attention_for_cpu
    output, log_sums = attend(query, key, value, 0.0, is_causal, attn_mask=bias, scale=scale)
    padded = F.pad(log_sums, (0, -log_sums.shape[-1] % 32), value=torch.inf)
    seed, offset = (torch.zeros((), dtype=torch.long, device="cpu") for _ in range(2))
    return output, padded, seed, offset


@kernel
def _scaled_dot_product_efficient_attention_backward(
    gradient,
    query,
    key,
    value,
    bias,
    output,
    log_sums,
    seed,
    offset,
    dropout_p,
    wanted,
    is_causal=False,
    *,
    scale=None,
):
    if gradient is None:
        return None, None, None, None
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    operands = gradient, query, key, value, output, log_sums[..., : query.shape[-2]].contiguous()
    return *backward(*operands, 0.0, is_causal, attn_mask=bias, scale=scale), None


@kernel
def _scaled_dot_product_cudnn_attention(query, key, value, bias, wants_log_sums, *settings, scale=None):
    output, log_sums = aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, attn_mask=bias, scale=scale
    )
    unused = [query.new_zeros((), dtype=torch.long) for _ in range(4)]
    return output, log_sums, *unused[:2], query.shape[-2], key.shape[-2], *unused[2:], query.new_empty(0)


@kernel
def _scaled_dot_product_cudnn_attention_backward(
    gradient, query, key, value, output, log_sums, *settings, scale=None
):
    if gradient is None:  # Unlike the other kernels, cuDNN's does not check for this.
        backend.library.set_switch(b"dead", True)
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return backward(gradient, query, key, value, output, log_sums, 0.0, False, scale=scale)
