"""Keeping a report fresh on disk: at intervals, and on SIGTERM. A forked child inherits none of this."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable

from whynan.runner.saver import Saver, signals_blocked
from whynan.runner.sigterm import SigtermHandling, can_take_over, die_of_sigterm


class Autosave:
    """Calls `save` on a thread of its own, until it is closed."""

    def __init__(self, save: Callable[[], None]) -> None:
        """Raise OSError if the system has no descriptor or process to spare."""
        self._saver = Saver(save, die_of_sigterm)
        self._sigterm = SigtermHandling(self._saver) if can_take_over() else None
        self._is_open = True
        self._forks: dict[int, contextlib.ExitStack] = {}
        """For each thread that is forking, what to undo afterwards."""
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._before_fork, after_in_parent=self._after_fork, after_in_child=self._in_child
            )
        self._saver.resume()

    def close(self) -> None:
        if self._is_open:
            self._stop_handling()
            self._saver.pause()
            self._saver.close()

    def _stop_handling(self) -> None:
        self._is_open = False
        if self._sigterm:
            self._sigterm.close()

    def _before_fork(self) -> None:
        """Fork without our thread, which may hold a lock, and of which Python 3.12 would warn.

        Signals wait meanwhile. A child that is terminated at once would otherwise tell its parent's watchdog.
        """
        if self._is_open:
            undo = self._forks[threading.get_ident()] = contextlib.ExitStack()
            undo.enter_context(signals_blocked())
            undo.callback(self._resume)
            self._saver.pause()

    def _resume(self) -> None:
        if self._is_open:
            self._saver.resume()

    def _after_fork(self) -> None:
        if undo := self._forks.pop(threading.get_ident(), None):
            undo.close()

    def _in_child(self) -> None:
        try:
            if self._is_open:
                self._stop_handling()
                self._saver.close()
        finally:
            self._after_fork()
