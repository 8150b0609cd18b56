"""The hook before each call of a compiled function."""

from __future__ import annotations

import contextlib

from whynan.events.listener import hearing
from whynan.torch_internals.compiling import noticing_compiled_calls
from whynan.torch_internals.patching import Shared


def _tell() -> None:
    for listener in hearing("before_compiled_call"):
        listener.before_compiled_call()


_installed = contextlib.ExitStack()
HOOK = Shared(lambda: _installed.enter_context(noticing_compiled_calls(_tell)), _installed.close)
