"""`Evidence`: the calls and tensors that are kept so that an origin can be explained later."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage

from whynan.graph.calls import Call
from whynan.graph.sites import Site
from whynan.torch_internals.tensors import is_mapped, readable
from whynan.weak_maps import WeakMap


class Write(NamedTuple):
    """One in-place write to a storage."""

    site: Site
    version: int | None
    """The version counter of the written tensor, before the write."""


Writes = WeakMap[UntypedStorage, deque[Write]]
"""The latest writes to each storage."""


@dataclass(eq=False)
class Evidence:
    """What the tracer keeps of one origin, in case its bad value reaches a symptom.

    Most of the tensors are the program's own and may have been overwritten, so read them through `intact`.
    """

    call: Call
    """The call that made the bad value. In a backward pass it is one op of a derivative's formula."""
    output: int
    """Which of `call.outputs()` holds the bad value."""
    bad: Tensor
    """A mask of the elements of that output which went bad in this call."""
    result: Tensor
    """The value of the first such element."""
    writes: Writes
    """The tracer's live record of in-place writes, which `intact` consults."""
    ancestors: list[Call] = field(default_factory=list)
    """Recent calls that led to the operands, oldest first."""
    lacks_ancestors: bool = False
    """Whether the search for them has been put off."""
    forward: Call | None = None
    """In a backward pass, the forward call whose derivative `call` is part of."""
    gradient: Tensor | None = None
    """The gradient that came into the derivative."""
    leaving: Tensor | None = None
    """The value of the first bad element in the gradient that the derivative returned."""
    saved: dict[str, Tensor] = field(default_factory=dict)
    """The tensors that the autograd node saved, by argument name, for when `forward` has left the tape."""
    is_gradient_sum: bool = False
    """Whether `call` is the engine adding up the gradients of a tensor that was used more than once."""
    unwritten: dict[int, Site] = field(default_factory=dict)
    """By `storage_id`, where each operand that was never written (as from `torch.empty`) was allocated."""
    size: int = 0
    """The bytes that it is charged against the evidence budget."""

    def intact(self, call: Call, tensor: Tensor) -> Tensor | None:
        """Return an operand as `call` read it, or None if its values were overwritten or not kept."""
        kept = call.before(tensor)
        if kept is not tensor:
            return None if kept is None or kept.is_meta else kept
        values = readable(tensor)
        if values is None or not is_mapped(values):
            return None
        writes = (write.site for write in tuple(self.writes.get(values.untyped_storage()) or ()))
        return (
            None if any(site.clock > call.site.clock and not site.op.is_view for site in writes) else tensor
        )

    def as_recorded(self, call: Call) -> Call | None:
        """Return `call` with the operands as it read them and no result, or None if any of them is lost."""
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
