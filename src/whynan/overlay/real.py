"""The `os` functions as they were before the overlay replaced them, for the overlay's own use."""

from __future__ import annotations

import types
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import os as real_os
else:
    import os

    real_os = types.SimpleNamespace(**vars(os))

__all__ = ["real_os"]
