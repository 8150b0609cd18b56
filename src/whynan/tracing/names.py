"""What the user calls a tensor."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor, nn

from whynan.frames import UserCode
from whynan.models import plain_path, unwrapped
from whynan.values import storage_id

MAX_FRAMES = 8


class Names:
    def __init__(self, user_code: UserCode, known: Mapping[str, Tensor]) -> None:
        self._user_code = user_code
        self._known = known
        self.models: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
        """The outermost modules that have been called."""

    def of(self, tensor: Tensor) -> str:
        """A name given at the start, a path in a model, a variable in the user's frames, or ""."""
        key = storage_id(tensor)
        sharing = [(name, other) for name, other in self._candidates() if storage_id(other) == key]
        exact = (name for name, other in sharing if other is tensor)
        return next(exact, sharing[0][0] if sharing else "")

    def _candidates(self) -> Iterator[tuple[str, Tensor]]:
        yield from self._known.items()
        variables: list[tuple[str, Any]] = []
        frame = self._user_code.innermost(sys._getframe())
        for _ in range(MAX_FRAMES):
            if frame is not None:
                variables += frame.f_locals.items()
                frame = self._user_code.innermost(frame.f_back)
        # isinstance would wake lazy proxies.
        models = [(f"{name}.", value) for name, value in variables if issubclass(type(value), nn.Module)]
        for prefix, model in (*models, *(("", model) for model in self.models.values())):
            yield from _state(model, prefix)
        yield from ((name, value) for name, value in variables if issubclass(type(value), Tensor))


def _state(model: nn.Module, prefix: str) -> Iterator[tuple[str, Tensor]]:
    if hasattr(model, "training"):  # it may be half constructed
        model = unwrapped(model)
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if not nn.parameter.is_lazy(tensor):
                yield prefix + plain_path(name), tensor
