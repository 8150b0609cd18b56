"""The hook around each module call."""

from __future__ import annotations

from typing import Any

from torch import nn

from whynan.events.listener import subscribers
from whynan.torch_internals.patch_table import Patch
from whynan.torch_internals.patching import Function, Shared


def _wrap_call(call: Function) -> Function:
    def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        entered = []
        try:
            for listener in subscribers["enter_module"]:
                if (token := listener.enter_module(module, args, kwargs)) is not None:
                    entered.append((listener, token))
            result = call(module, *args, **kwargs)
            for listener, token in reversed(entered):
                listener.leave_module(module, token)
        except BaseException:
            for listener in subscribers["enter_module"]:
                listener.module_raised(module)
            raise
        return result

    return call_module


HOOK = Shared.wrapping({Patch.MODULE_CALL: _wrap_call})
