"""What is kept about the making of a bad value, in case it comes to matter."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

from whynan.graph.calls import Call
from whynan.graph.sites import Site
from whynan.torch_internals.tensors import readable


class Write(NamedTuple):
    site: Site
    version: int | None
    """The version counter of the written tensor, before the write."""


Writes = WeakKeyDictionary[UntypedStorage, deque[Write]]


@dataclass(eq=False)
class Evidence:
    call: Call
    """The call that made the bad value. In a backward pass it is a step of the derivative's formula."""
    output: int
    bad: Tensor
    """Which elements of `call.outputs()[output]` belong to this source."""
    result: Tensor
    """The first of them."""
    writes: Writes
    ancestors: list[Call] = field(default_factory=list)
    """Recent calls that led to the operands, oldest first."""
    forward: Call | None = None
    """The forward call being differentiated."""
    gradient: Tensor | None = None
    """The gradient that came into the derivative."""
    leaving: Tensor | None = None
    """What the first bad element had become when it left the derivative."""
    saved: dict[str, Tensor] = field(default_factory=dict)
    """What the node saved, by argument name, for when `forward` has left the tape."""
    is_gradient_sum: bool = False
    """Whether `call` is the engine adding up the gradients of a tensor that was used more than once."""
    unwritten: dict[int, Site] = field(default_factory=dict)
    """Where each operand that holds nothing but garbage was allocated, by `storage_id`."""
    size: int = 0

    def intact(self, call: Call, tensor: Tensor) -> Tensor | None:
        """An operand's values as `call` read them, or None if they have been overwritten since."""
        kept = call.before(tensor)
        if kept is not tensor:
            return kept
        values = readable(tensor)
        if values is None:
            return None
        writes = (write.site for write in tuple(self.writes.get(values.untyped_storage(), ())))
        return (
            None if any(site.clock > call.site.clock and not site.op.is_view for site in writes) else tensor
        )

    def as_recorded(self, call: Call) -> Call | None:
        """`call` with the operands that it read and no result, or None if any of them is lost."""
        lost = False

        def recorded(name: str, value: Any) -> Any:
            nonlocal lost
            if not isinstance(value, Tensor) or name in call.op.unread:
                return value
            kept = self.intact(call, value)
            lost |= kept is None
            return kept

        whole = call.substituted(recorded)
        return None if lost else whole
