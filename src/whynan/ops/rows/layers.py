"""Layers, losses and linear algebra: kernels that do many steps at once."""

from __future__ import annotations

from dataclasses import replace

from whynan.ops.spec import Family, KnownFailure, OpSpec, SafeForm, Spectrum, rows_like
from whynan.results.finding import BadValue

_NORMALIZATION = OpSpec("", family=Family.NORMALIZATION)
_INVERSE = OpSpec("", family=Family.INVERSE, needs_full_rank=True)
_ELEMENT_LOSS = OpSpec("", family=Family.ELEMENT_LOSS)

ROWS = [
    OpSpec(
        "softmax",
        kernels=("_softmax", "_safe_softmax"),
        family=Family.SOFTMAX,
        never_zero=True,
        saturates=True,
    ),
    OpSpec(
        "log_softmax",
        kernels=("_log_softmax",),
        family=Family.SOFTMAX,
        in_log_space=True,
        saturates_at_zero=True,
    ),
    OpSpec(
        "scaled_dot_product_attention",
        kernels=("_scaled_dot_product*", "_flash_*", "_efficient_attention*"),
        family=Family.ATTENTION,
        returns_workspace=True,
    ),
    OpSpec("_transformer_encoder_layer_fwd", shown_as="TransformerEncoderLayer", family=Family.ATTENTION),
    OpSpec("_native_multi_head_attention", shown_as="MultiheadAttention", family=Family.ATTENTION),
    OpSpec("_masked_softmax", shown_as="masked_softmax", family=Family.ATTENTION),
    replace(
        _NORMALIZATION,
        name="batch_norm",
        kernels=(
            "native_batch_norm",
            "_native_batch_norm*",
            "_batch_norm*",
            "batch_norm_*",
            "cudnn_batch_norm",
            "miopen_batch_norm",
        ),
    ),
    replace(_NORMALIZATION, name="layer_norm", kernels=("native_layer_norm",)),
    replace(_NORMALIZATION, name="group_norm", kernels=("native_group_norm",)),
    replace(_NORMALIZATION, name="rms_norm", kernels=("_fused_rms_norm",)),
    OpSpec("weight_norm", kernels=("_weight_norm", "_weight_norm_interface"), family=Family.WEIGHT_NORM),
    *rows_like(OpSpec("", total=True), "convolution convolution_backward"),
    OpSpec("nll_loss", kernels=("nll_loss_forward", "nll_loss2d_forward"), family=Family.CLASS_LOSS),
    *rows_like(replace(_ELEMENT_LOSS, total=True), "mse_loss smooth_l1_loss huber_loss"),
    replace(_ELEMENT_LOSS, name="binary_cross_entropy", asserts_values=True),
    replace(_ELEMENT_LOSS, name="binary_cross_entropy_with_logits"),
    OpSpec("rnn", kernels=("_cudnn_rnn", "miopen_rnn"), noun="a recurrent layer"),
    OpSpec(
        "dropout",
        kernels=("native_dropout", "native_dropout_backward"),
        pointwise=True,
        total=True,
        multiplies=True,
        rescales=True,
    ),
    OpSpec("ctc_loss", kernels=("_ctc_loss",), family=Family.CTC_LOSS, returns_workspace=True),
    OpSpec(
        "_cudnn_ctc_loss",
        kernels=("miopen_ctc_loss",),
        shown_as="ctc_loss",
        family=Family.CTC_LOSS,
        returns_workspace=True,
    ),
    OpSpec(
        "eigh",
        kernels=("_linalg_eigh",),
        spectrum=Spectrum("eigenvalues", "eigenvalues", 0),
        safe_form=SafeForm.UNEVEN_DIAGONAL,
        sums=True,
    ),
    OpSpec("eig", kernels=("linalg_eig",), spectrum=Spectrum("eigenvalues", "eigenvalues", 0)),
    OpSpec(
        "svd",
        kernels=("_linalg_svd",),
        spectrum=Spectrum("singular values", "S", 1),
        safe_form=SafeForm.UNEVEN_DIAGONAL,
    ),
    OpSpec("cholesky", kernels=("linalg_cholesky_ex",), aliases=("cholesky_ex",), family=Family.CHOLESKY),
    replace(_INVERSE, name="inv", kernels=("linalg_inv_ex",), aliases=("inverse", "inv_ex")),
    replace(_INVERSE, name="solve", kernels=("_linalg_solve_ex",), aliases=("solve_ex",)),
    replace(_INVERSE, name="lu_factor", kernels=("linalg_lu_factor_ex",), aliases=("lu_factor_ex",)),
    OpSpec("det", kernels=("_linalg_det",)),
    OpSpec(
        "slogdet",
        kernels=("_linalg_slogdet", "linalg_slogdet"),
        needs_full_rank=True,
        known_failure=KnownFailure(
            BadValue.NEG_INF,
            "divide-by-zero",
            "a singular matrix",
            "Its determinant is 0, and log(0) is -inf.",
            "Keep the matrix away from singular, for instance by adding a small multiple of the identity.",
        ),
    ),
    OpSpec(  # Torch runs slogdet, and then writes NaN where the sign is negative.
        "logdet",
        known_failure=KnownFailure(
            BadValue.NAN,
            "domain",
            "a matrix with a negative determinant",
            "A negative number has no real logarithm.",
            "A covariance must be positive definite: build it as L @ L.mT. If log |det| is meant, as in a "
            "flow, use torch.linalg.slogdet(...).logabsdet.",
        ),
    ),
    OpSpec("step", family=Family.OPTIMIZER_STEP, noun="the optimizer step"),
    OpSpec("_amp_foreach_non_finite_check_and_unscale", pointwise=True, tests_finiteness=True),
]
