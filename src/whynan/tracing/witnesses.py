"""When the program last set up something that would notice if a backward pass ran twice."""

from __future__ import annotations

import threading
from collections.abc import Callable

from whynan.torch_internals.engine import hooks_registered
from whynan.weak_maps import WeakMap


class Witnesses:
    """Hooks, retained gradients, custom Functions, checkpoints and wrapper subclasses are all witnesses.

    Torch cannot list those of a graph. But a graph that was begun after the latest one has none, apart from
    the hooks on its leaves.
    """

    def __init__(self, tick: Callable[[], int]) -> None:
        self._tick, self._clock, self._hooks = tick, tick(), hooks_registered()
        self.threads = 0
        """How many have made nodes."""
        self.traced: WeakMap[threading.Thread, None] = WeakMap()

    def is_one_thread_alone(self) -> bool:
        """Return whether only one thread has made nodes, and none is running that could make any unseen."""
        return self.threads == 1 and all(each in self.traced for each in threading.enumerate())

    def note(self) -> None:
        self._clock = self._tick()

    def latest(self) -> int:
        """Return the clock of the latest witness. A hook counts as of now, since it shows only in a count."""
        if self._hooks != hooks_registered():
            self._clock, self._hooks = self._tick(), hooks_registered()
        return self._clock
