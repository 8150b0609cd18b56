"""Telling memory that nothing has written from memory that a kernel has written behind torch's back.

A Triton kernel is handed the result of `torch.empty`, and fills it without any op. So the memory's checksum
is taken when it is allocated, without waiting for the device, and is compared only if the memory matters.
"""

from __future__ import annotations

import torch
from torch import Tensor

from whynan.graph.sites import Site
from whynan.tracing.origins import Origin

MAX_BYTES = 1 << 30
_INTEGERS = {2: torch.int16, 4: torch.int32}


def checksum_if_exposed(site: Site, values: Tensor) -> Tensor | None:
    """Return the checksum of fresh memory, unless torch has allocated it for its own use."""
    is_exposed = site.direct and not site.op.spec.resizes
    return _checksum(values) if is_exposed and values.untyped_storage().nbytes() <= MAX_BYTES else None


def has_changed(allocation: Origin, values: Tensor) -> bool:
    """Return whether memory that no op has written is no longer what it was when it was allocated."""
    if allocation.checksum is None:
        # Torch's own backward code, such as DataParallel's, reads only what it has had a library fill.
        return allocation.site.node is not None and not allocation.site.direct
    return not torch.equal(allocation.checksum, _checksum(values))


def _checksum(values: Tensor) -> Tensor:
    count = values.untyped_storage().nbytes() // values.itemsize
    integer = _INTEGERS.get(values.itemsize, torch.int64)
    return values.data.as_strided((count,), (1,), 0).view(integer).sum(dtype=integer)
