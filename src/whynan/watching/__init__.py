"""`guard` and `watch`: check every step for next to nothing, and trace only the one that fails."""

from whynan.watching.guarding import guard
from whynan.watching.loop import watch

__all__ = ["guard", "watch"]
