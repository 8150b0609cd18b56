"""Keeping `ctc_loss` working on an accelerator, with lengths that are on the host.

Plain torch reads such lengths into lists. Under a dispatch mode it keeps the tensors, and then divides the
device's losses by the host's lengths, which raises.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from whynan.torch_internals.dispatch import untraced
from whynan.torch_internals.patch_table import Patch
from whynan.torch_internals.patching import Function, Patches
from whynan.tracing.thread import TracedThread, while_tracing

_ARGUMENTS = ("log_probs", "targets", "input_lengths", "target_lengths")


def install(patches: Patches) -> None:
    patches.wrap(Patch.CTC_LOSS, _with_listed_lengths)


@while_tracing
def _with_listed_lengths(thread: TracedThread, ctc_loss: Function, *args: Any, **kwargs: Any) -> Any:
    named = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
    log_probs, lengths = named.get("log_probs"), [named.get(name) for name in _ARGUMENTS[2:]]
    tensors = [each for each in lengths if isinstance(each, Tensor) and not each.is_floating_point()]
    if len(tensors) < 2 or not isinstance(log_probs, Tensor) or log_probs.is_cpu or not tensors[1].is_cpu:
        return ctc_loss(*args, **kwargs)
    with untraced():
        named |= {name: each.reshape(-1).tolist() for name, each in zip(_ARGUMENTS[2:], tensors, strict=True)}
    return ctc_loss(*(named.pop(name) for name in _ARGUMENTS), *args[len(_ARGUMENTS) :], **named)
