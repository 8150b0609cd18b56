"""Finding the optimizers and models of a program that names them to nobody."""

from __future__ import annotations

import contextlib
import math
import time
import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from whynan.recording.layers import outermost_modules, parameters_of
from whynan.torch_internals.compiling import never_compiled
from whynan.torch_internals.patching import Function, Patches
from whynan.watching.parts import Parts

FREE_SEARCHES = 8
"""After so many, searching the heap may take no more than a fiftieth of the time."""


class Discovery:
    """It keeps nothing alive."""

    def __init__(self) -> None:
        self.updates = 0
        """How many times any optimizer has stepped."""
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()
        self._models: list[weakref.ref[nn.Module]] = []
        self._searches = 0
        self._next_search = -math.inf

    @contextlib.contextmanager
    def installed(self, on_update: Function) -> Iterator[None]:
        @never_compiled
        def stepped(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
            self._optimizers[optimizer] = None  # a copied or unpickled one was never constructed
            self.updates += 1
            on_update()

        def noting(create: Function) -> Function:
            def wrapper(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
                create(optimizer, *args, **kwargs)
                self._optimizers[optimizer] = None

            return wrapper

        with contextlib.ExitStack() as exits:
            patches = Patches()
            exits.callback(patches.undo)
            patches.wrap(Optimizer, "__init__", noting)
            exits.enter_context(register_optimizer_step_post_hook(stepped))
            yield

    def optimizers(self) -> list[Optimizer]:
        return [optimizer for optimizer in self._optimizers if optimizer.param_groups]

    def parts(self) -> Parts:
        """Every live optimizer, and the outermost modules that hold its parameters."""
        optimizers = self.optimizers()
        wanted = {id(p) for each in optimizers for p in parameters_of(each) if isinstance(p, nn.Parameter)}
        models, unowned = _owners([model for held in self._models if (model := held()) is not None], wanted)
        if unowned and (started := time.monotonic()) >= self._next_search:
            models, _ = _owners(outermost_modules(), wanted)
            self._searches += 1
            if self._searches >= FREE_SEARCHES:
                self._next_search = started + 50 * (time.monotonic() - started)
        self._models = [weakref.ref(model) for model in models]
        return Parts(models, optimizers)


def _owners(candidates: list[nn.Module], wanted: set[int]) -> tuple[list[nn.Module], set[int]]:
    """The fewest of `candidates` that hold the wanted parameters, and the ids of those that none holds."""
    holdings = [(model, wanted.intersection(map(id, nn.Module.parameters(model)))) for model in candidates]
    owners, unowned = [], set(wanted)
    for model, held in sorted(holdings, key=lambda pair: -len(pair[1])):
        if held & unowned:
            owners.append(model)
            unowned -= held
    return owners, unowned
