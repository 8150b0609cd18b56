"""The dispatcher: entering a mode, hiding ops from it, and running an op as plain torch would."""

from __future__ import annotations

from contextlib import AbstractContextManager

import torch


def untraced() -> AbstractContextManager[object]:
    """Hide this thread's ops from every dispatch mode."""
    guard: AbstractContextManager[object] = torch.utils._python_dispatch._disable_current_modes()
    return guard
