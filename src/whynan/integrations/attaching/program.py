"""What the parts of `whynan run --watch` share, on all threads."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor
from torch.optim import Optimizer

from whynan import faults
from whynan.errors import NonFiniteError, hide_own_frames
from whynan.frames import UserCode
from whynan.loops.source import Loop, LoopFinder
from whynan.reports.text import say
from whynan.session.session import Session
from whynan.torch_internals.samplers import Indices
from whynan.weak_maps import WeakMap

MAX_BATCHES_AHEAD = 8
_T = TypeVar("_T")


class Program:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.user_code = UserCode(session.options.user_code)
        self.loops = LoopFinder(self.user_code)
        self.not_steps: set[Loop] = set()
        """The loops whose turns are more than a step: they construct an optimizer, or make many updates."""
        self.optimizers: WeakMap[Optimizer, None] = WeakMap()
        self.batches = FetchedBatches()
        self.is_broken = False
        self._finalizers: WeakMap[Optimizer, Any] = WeakMap()

    def when_freed(self, optimizer: Optimizer, callback: Callable[[], None]) -> None:
        method = weakref.WeakMethod(callback)
        if optimizer not in self._finalizers:
            self._finalizers[optimizer] = finalizer = weakref.finalize(
                optimizer, lambda: (method() or bool)()
            )
            finalizer.atexit = False

    def contain(self, work: Callable[..., _T], *args: Any) -> _T | None:
        """Do `work`. After a bug in it, stop watching and let the program go on."""
        if self.is_broken:
            return None
        try:
            return work(*args)
        except NonFiniteError as error:
            hide_own_frames(error)
            raise
        except faults.ours(Exception) as error:
            self.is_broken, step = True, self.session.steps.finished
            say(f"stopped watching at step {step}, after a fault of its own ({faults.describe(error)})")
            self.session.unchecked["fault"] = f"The steps from {step} on, after a fault in whynan."
            return None


class FetchedBatches:
    """The dataset indices of the latest batches. A batch is known by its first tensor, and is not kept."""

    def __init__(self) -> None:
        self._latest: deque[tuple[weakref.ref[Any], Indices]] = deque(maxlen=MAX_BATCHES_AHEAD)

    def add(self, batch: Any, indices: Indices) -> None:
        if indices and (tensor := _first_tensor(batch)) is not None:
            self._latest.appendleft((weakref.ref(tensor), indices))

    def indices_of(self, batch: Any) -> Indices:
        if not self._latest or (tensor := _first_tensor(batch)) is None:
            return None
        return next((indices for known, indices in tuple(self._latest) if known() is tensor), None)


def _first_tensor(batch: Any, depth: int = 4) -> Tensor | None:
    if isinstance(batch, Tensor):
        return batch
    batch = getattr(batch, "data", batch) if hasattr(batch, "keys") else batch  # Such as a tokenizer's.
    items = batch.values() if isinstance(batch, dict) else batch if isinstance(batch, list | tuple) else ()
    for _, item in zip(range(MAX_BATCHES_AHEAD if depth else 0), items, strict=False):
        if (tensor := _first_tensor(item, depth - 1)) is not None:
            return tensor
    return None
