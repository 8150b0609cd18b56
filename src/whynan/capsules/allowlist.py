"""The only ops that a capsule may run: arithmetic that neither writes nor draws random numbers.

A capsule may come from a stranger, so this is a list of its own. A new row of the op table allows nothing.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from whynan.results.codec import FormatError
from whynan.torch_internals.operators import Operator, find_aten, writes

# Every op that torch tags as pointwise is allowed too.
_GROUPS = {
    "pointwise, but untagged": """
        _to_copy copy angle atan2 complex polar floor_divide glu hardswish hardtanh leaky_relu
        log_sigmoid_forward masked_fill _prelu_kernel softplus xlogy special_entr special_xlog1py
        special_ndtri special_log_ndtr tril triu softplus_backward leaky_relu_backward elu_backward
        hardtanh_backward mish_backward native_dropout_backward
    """,
    "pointwise, over lists": """
        _foreach_add _foreach_mul _foreach_div _foreach_sqrt _foreach_addcmul _foreach_addcdiv _foreach_norm
    """,
    "reductions": """
        sum nansum mean prod cumsum cumprod logcumsumexp logsumexp amax amin max min median nanmedian var
        std var_mean std_mean norm linalg_vector_norm dist trace renorm sort topk _cdist_forward
        _euclidean_dist _pdist_forward
    """,
    "products": """
        mm bmm mv dot vdot addmm addmv addbmm baddbmm addr linalg_cross convolution convolution_backward
    """,
    "linear algebra": """
        _linalg_eigh linalg_eig _linalg_svd linalg_qr linalg_cholesky_ex cholesky cholesky_inverse
        cholesky_solve linalg_inv_ex linalg_pinv _linalg_solve_ex linalg_solve_triangular _linalg_det
        _linalg_slogdet linalg_matrix_exp logdet
    """,
    "layers": """
        _softmax _log_softmax _safe_softmax _masked_softmax _softmax_backward_data
        _log_softmax_backward_data native_layer_norm native_group_norm native_batch_norm
        _weight_norm_interface avg_pool2d avg_pool3d _adaptive_avg_pool2d
        _native_batch_norm_legit_functional embedding_dense_backward
    """,
    "losses": """
        mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy
        binary_cross_entropy_with_logits nll_loss_forward nll_loss2d_forward mse_loss_backward
        binary_cross_entropy_backward
    """,
    "moving data": """
        view _unsafe_view reshape t transpose permute expand squeeze unsqueeze select slice diagonal flip
        cat stack gather index_select index_add scatter_add scatter_reduce view_as_real view_as_complex
    """,
    "composite, which inference mode does not decompose": """
        matmul linear einsum conv1d conv2d conv3d softmax log_softmax layer_norm group_norm rms_norm
        cosine_similarity cdist cross_entropy_loss kl_div nanmean linalg_norm to type_as
    """,
}
ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
"""Torch tags it as random, but it draws numbers only for dropout, which `check_arguments` refuses."""
SEQUENCE_KERNELS = frozenset({"_ctc_loss", "_native_multi_head_attention", "_transformer_encoder_layer_fwd"})
"""Allowed as the last op only: their shapes do not tell how much memory they need."""
NAMED = SEQUENCE_KERNELS | {ATTENTION, *(name for group in _GROUPS.values() for name in group.split())}


def allowed_operator(name: str) -> Operator:
    """Return the aten op of a name such as "div.Tensor". Raise a FormatError if it is not allowed."""
    found = find_aten(name)
    if found is None:
        raise FormatError(f"torch {torch.__version__} has no op {name!r}")
    base = name.partition(".")[0]
    draws = torch.Tag.nondeterministic_seeded in found.tags and base != ATTENTION
    if writes(found) or draws or not (base in NAMED or torch.Tag.pointwise in found.tags):
        raise FormatError(f"{name} is not among the tensor arithmetic that a capsule may run")
    return found


def check_arguments(name: str, named: dict[str, Any]) -> None:
    """Refuse dropout, and sizes and indices that a kernel would follow without checking them."""
    if named.get("dropout_p"):
        raise FormatError("a capsule may not draw random numbers")
    if name.startswith("embedding_dense_backward.") and named["scale_grad_by_freq"]:
        raise FormatError("a capsule may not scale an embedding's gradient by frequency")
    if name.startswith("_weight_norm_interface."):
        _check_channels(name, named["v"], named["dim"], [named["g"]])
    if "native_batch_norm" in name:
        per_channel = [named[each] for each in ("weight", "bias", "running_mean", "running_var")]
        _check_channels(name, named["input"], 1, per_channel)
    if name.startswith("_ctc_loss."):
        log_probs, targets, lengths = named["log_probs"], named["targets"], named["target_lengths"]
        if targets.dim() == 2:  # what pads a row is never read
            targets = targets[torch.arange(targets.shape[1]) < torch.as_tensor(lengths)[:, None]]
        if ((targets < 0) | (targets >= log_probs.shape[-1])).any():
            raise FormatError("the targets of its CTC loss are out of range")


def _check_channels(name: str, values: Tensor, dim: int, per_channel: list[Tensor | None]) -> None:
    if not values.numel() or any(
        each is not None and each.numel() != values.shape[dim] for each in per_channel
    ):
        raise FormatError(f"{name} needs one value of each parameter for each channel")
