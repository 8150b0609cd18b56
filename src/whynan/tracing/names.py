"""What the user calls a tensor."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from torch import Tensor, nn

from whynan.frames import UserCode, variables_of
from whynan.models import named_buffers, named_weights
from whynan.results.finding import Subject
from whynan.values import storage_id
from whynan.weak_maps import WeakMap

MAX_FRAMES = 8
_Name = TypeVar("_Name")


class TensorNames:
    def __init__(self, user_code: UserCode) -> None:
        self._user_code = user_code
        self.given: dict[Subject, Tensor] = {}
        """Tensors that existed before tracing began, as the tracer's owner knows them."""
        self.models: WeakMap[nn.Module, None] = WeakMap()
        """The outermost modules that have been called."""

    def of(self, tensor: Tensor) -> str:
        """Return a tensor's path in a model or its variable in the user's frames, or "" if it has neither."""
        if name := _best_name(tensor, self._in_the_program()):
            return name
        given = _best_name(tensor, self.given.items())
        return given.name if given else ""

    def subject_of(self, tensor: Tensor) -> Subject:
        return _best_name(tensor, self.given.items()) or Subject("tensor", self.of(tensor))

    def _in_the_program(self) -> Iterator[tuple[str, Tensor]]:
        variables: list[tuple[str, Any]] = []
        frame = self._user_code.innermost(sys._getframe())
        for _ in range(MAX_FRAMES):
            if frame is not None:
                variables += variables_of(frame).items()
                frame = self._user_code.innermost(frame.f_back)
        # isinstance would wake lazy proxies.
        models = [(f"{name}.", value) for name, value in variables if issubclass(type(value), nn.Module)]
        for prefix, model in (*models, *(("", model) for model in self.models.live_keys())):
            if hasattr(model, "training"):  # It may be half constructed.
                yield from ((prefix + name, t) for name, t in (*named_weights(model), *named_buffers(model)))
        yield from ((name, value) for name, value in variables if issubclass(type(value), Tensor))


def _best_name(tensor: Tensor, candidates: Iterable[tuple[_Name, Tensor]]) -> _Name | None:
    """Return the name of `tensor` itself, or else that of the first candidate which shares its memory."""
    key = storage_id(tensor)
    sharing = [(name, other) for name, other in candidates if storage_id(other) == key]
    exact = (name for name, other in sharing if other is tensor)
    return next(exact, sharing[0][0] if sharing else None)
