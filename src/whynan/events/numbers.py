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
_last_read: dict[tuple[int, int], bool] = {}
"""By a code object's `id` and an offset in it, the truth read there last, or True after a finite number."""
_after_bad: set[tuple[int, int]] = set()
"""The readers whose last number was not finite."""
_FORMAT = Tensor.__format__.__code__


def _wrap_read(read: Function) -> Function:
    @only_inlined
    def read_number(tensor: Tensor) -> Any:
        value = read(tensor)
        if not is_dynamo_compiling():
            _check(tensor, value)
        return value

    return read_number


@never_compiled
def _check(tensor: Tensor, value: object) -> None:
    caller = sys._getframe(1).f_back
    if caller is not None and caller.f_code is _FORMAT:
        caller = caller.f_back
    if caller is None:
        return
    last = _last_read.get(reader := (id(caller.f_code), caller.f_lasti))
    if type(value) is float and value - value != 0:
        _after_bad.add(reader)
        for listener in hearing("bad_number_read"):
            listener.bad_number_read(tensor, value, last is not None)
        return
    if _after_bad and reader in _after_bad:
        _after_bad.discard(reader)
        for listener in hearing("finite_number_read"):
            listener.finite_number_read()
    if last is not (now := value is not False):
        if last is not None or len(_last_read) < MAX_READERS:
            _last_read[reader] = now
        for listener in hearing("test_flipped") if last is not None else ():
            listener.test_flipped()


HOOK = Shared.wrapping(dict.fromkeys((Patch.ITEM, Patch.FLOAT, Patch.BOOL), _wrap_read))
