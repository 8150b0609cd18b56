"""The hooks around reading a tensor as a Python number. The value is at hand, so checking it is free."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from whynan.events.listener import hearing
from whynan.torch_internals.compiling import never_compiled, only_inlined
from whynan.torch_internals.patch_table import Patch
from whynan.torch_internals.patching import Function, Shared

MAX_READERS = 4096
_finite_readers: set[tuple[int, int]] = set()
"""The instructions that have read a finite number, each as the `id` of its code and its offset."""
_FORMAT = Tensor.__format__.__code__


def _wrap_read(read: Function) -> Function:
    @only_inlined
    def read_number(tensor: Tensor) -> Any:
        value = read(tensor)
        if not is_dynamo_compiling() and type(value) is float:
            _check(tensor, value)
        return value

    return read_number


@never_compiled
def _check(tensor: Tensor, value: float) -> None:
    caller = sys._getframe(1).f_back
    if caller is not None and caller.f_code is _FORMAT:
        caller = caller.f_back
    reader = (0, 0) if caller is None else (id(caller.f_code), caller.f_lasti)
    if value - value != 0:
        for listener in hearing("bad_number_read"):
            listener.bad_number_read(tensor, value, reader in _finite_readers)
    elif len(_finite_readers) < MAX_READERS:
        _finite_readers.add(reader)


HOOK = Shared.wrapping({Patch.ITEM: _wrap_read, Patch.FLOAT: _wrap_read})
