"""Calling an operator from a dispatch handler, with the result that it would have had without one.

A handler runs with autocast and autograd off. That is right for a kernel, but not for the ops inside one.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch._C import DispatchKey
from torch.utils._pytree import tree_leaves

from whynan.torch_internals.devices import waiting_for_the_host
from whynan.torch_internals.dispatch import Mode, has_other_modes
from whynan.torch_internals.schemas import COLLECTIVES

_FAST_BINDINGS = (
    "add.Tensor",
    "sub.Tensor",
    "rsub.Scalar",
    "mul.Tensor",
    "mm",
    "addmm",
    "t",
    "neg",
    "sigmoid",
    "sum.dim_IntList",
)
_COPIES = {"_to_copy": 0, "copy_": 1}
"""The ops that may return before their result has reached the host, each with the position of its source."""
_CALL_AUTOCAST_OPS = {
    "affine_grid_generator": "aten::affine_grid_generator",
    "_trilinear": "aten::bilinear",
    "_native_multi_head_attention": "aten::_native_multi_head_attention",
    "_transformer_encoder_layer_fwd": "aten::_transformer_encoder_layer_fwd",
}
"""The kernels that call ops which autocast handles, each with the operator through which it is reached."""
_AUTOCAST = tuple(key for name, key in DispatchKey.__members__.items() if name.startswith("Autocast"))
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key


def direct_call(func: Any) -> Any:
    """Return the fastest callable for an operator. `torch.add` parses arguments faster than `torch.ops`."""
    if type(func) is not torch._ops.OpOverload:
        return func
    if not torch._C._dispatch_has_kernel(
        func.name()
    ):  # It is one of TorchScript's own, such as prim::device.
        return func._op
    namespace, _, name = func.name().partition("::")
    if namespace == "aten" and name in _FAST_BINDINGS:
        return getattr(torch, name.partition(".")[0])
    if namespace == "aten" and name in _COPIES:
        return waiting_for_the_host(func._op, _COPIES[name])
    is_custom, call = namespace not in ("aten", "profiler", *COLLECTIVES), func._op
    if is_custom and _lacks_autograd_kernel(func.name()):
        call = functools.partial(_with_autograd, call)
    if is_custom or name in _CALL_AUTOCAST_OPS:
        outermost = func.name() if is_custom else _CALL_AUTOCAST_OPS[name]
        call = functools.partial(_with_callers_keys, _unhandled(outermost, _AUTOCAST), call)
    return call


def decompose(mode: Mode, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a composite op so that its parts reach `mode`. Inference mode delivers it whole."""

    def run() -> Any:
        try:
            mode.push()
            return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    tracks_views = torch.is_inference_mode_enabled() and any(r.alias_info for r in func._schema.returns)
    keys = (*_AUTOCAST, DispatchKey.ADInplaceOrView) if tracks_views else _AUTOCAST
    return _with_callers_keys(_unhandled(func.name(), keys), run)


@functools.cache
def _unhandled(name: str, keys: tuple[DispatchKey, ...]) -> tuple[DispatchKey, ...]:
    """Return the keys that have no kernel for an operator. One that has stays off for the op's parts."""
    return tuple(key for key in keys if not _has_kernel(name, key))


def _with_callers_keys(
    keys: tuple[DispatchKey, ...], run: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call `run` with each of `keys` on or off as it was where the op was called."""
    included, excluded = (
        torch._C._dispatch_tls_local_include_set(),
        torch._C._dispatch_tls_local_exclude_set(),
    )
    with torch._C._RestorePythonTLSSnapshot():  # type: ignore[attr-defined]
        were_on = [key for key in keys if not torch._C._dispatch_tls_is_dispatch_key_excluded(key)]
        if were_on and not (has_other_modes() or _is_inside_other_handler()):
            excluded = functools.reduce(torch._C.DispatchKeySet.remove, were_on, excluded)
        # Each op inside takes a snapshot of its own.
        with torch._C._ForceDispatchKeyGuard(included, excluded.remove(DispatchKey.PythonTLSSnapshot)):
            return run(*args, **kwargs)


def _is_inside_other_handler() -> bool:
    """Return whether another `__torch_dispatch__` called the op. It runs with the keys off in any case."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "__torch_dispatch__" and not str(
            frame.f_globals.get("__name__")
        ).startswith("whynan."):
            return True
        frame = frame.f_back
    return False


def _lacks_autograd_kernel(name: str) -> bool:
    kernels = ("Autograd", "AutogradCPU", "AutogradCUDA", "CompositeImplicitAutograd")
    return not any(_has_kernel(name, key) for key in kernels)


def _with_autograd(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call an op whose gradient, if any, comes from the ops inside it."""
    tensors = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor))
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        for key in (DispatchKey.AutogradFunctionality, DispatchKey.ADInplaceOrView):
            torch._C._dispatch_tls_set_dispatch_key_excluded(key, False)  # until the handler returns
    return operator(*args, **kwargs)


def numbers_as_tensors(func: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Return `args` with a tensor for each number that the operator refuses, or None if there is none.

    A constant in a TorchScript graph is a tensor, which torch hands to a handler as a Python number.
    """
    if type(func) is not torch._ops.OpOverload or torch._C._should_allow_numbers_as_tensors(func._opname):
        return None
    refused = [
        isinstance(value, int | float | complex) and str(declared.type) in ("Tensor", "Optional[Tensor]")
        for value, declared in zip(args, func._schema.arguments, strict=False)
    ]
    if not any(refused):
        return None
    operands = [
        value for value in args if isinstance(value, torch.Tensor) and torch.Tag.pointwise in func.tags
    ]

    def as_tensor(number: complex) -> torch.Tensor:
        widest = {float: torch.float64, complex: torch.complex128}.get(type(number))
        dtype = torch.result_type(operands[-1], number) if operands else widest
        return torch.tensor(number, dtype=dtype, device="cpu")

    return tuple(
        as_tensor(value) if is_refused else value for value, is_refused in zip(args, refused, strict=True)
    )
