"""The outermost modules that a traced program has called. None of them is kept alive."""

from __future__ import annotations

import itertools
import sys
import traceback
import weakref
from typing import Any

from torch import nn

from whynan.frames import self_of
from whynan.graph.calls import size_of
from whynan.graph.scopes import Layout
from whynan.torch_internals.entry_points import is_module_call
from whynan.torch_internals.training import is_constructed
from whynan.tracing.tape import Tape

MAX_CALLERS = 16
"""How many frames are searched for the module that a call belongs to."""


class CalledModels:
    def __init__(self, tape: Tape) -> None:
        self._tape = weakref.ref(tape)
        self._layouts: dict[int, tuple[weakref.ReferenceType[nn.Module], Layout]] = {}
        """By `id`, since a module need not be hashable."""

    def layout_of(self, model: nn.Module) -> Layout:
        key = id(model)
        if (known := self._layouts.get(key)) is None or known[0]() is not model:
            layouts, tape, size = self._layouts, self._tape, size_of(list(nn.Module.parameters(model)))

            def on_freed(_: object) -> None:
                layouts.pop(key, None)
                # The tape has its weights as operands. A large model must not outlast its last user.
                if (alive := tape()) is not None:
                    alive.charge(size)

            known = layouts[key] = weakref.ref(model, on_freed), Layout(model)
        return known[1]

    def owner_of(self, module: nn.Module) -> nn.Module:
        """Return the outermost module whose method, such as `training_step`, is calling `module`, or else it."""
        for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe()), MAX_CALLERS):
            caller: Any = None if is_module_call(frame.f_code) else self_of(frame)
            is_module = issubclass(type(caller), nn.Module)  # isinstance would wake lazy proxies.
            if (
                is_module
                and caller is not module
                and is_constructed(caller)
                and self.layout_of(caller).holds(module)
            ):
                module = caller
        return module
