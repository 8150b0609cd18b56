"""Replacing this process by another command, once python has finished with the program."""

from __future__ import annotations

import ctypes
import functools
import gc
import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence


def exec_at_the_end(command: Sequence[str], folder: str, environment: Mapping[str, str]) -> None:
    """Have this process become `command` as it exits. That frees all its memory, on any device too.

    By then python has joined the program's threads and children, run its `atexit` callbacks and torn down its
    modules, which closes the files that it left open. If the command cannot start, the exit goes on.
    """
    streams = [stream for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__) if stream]
    timers = signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF  # They would outlast the exec.
    tidying = [
        gc.collect,
        *(stream.flush for stream in streams if hasattr(stream, "flush")),
        functools.partial(ctypes.CDLL(None).fflush, None),
        *(functools.partial(signal.setitimer, timer, 0) for timer in timers),
        functools.partial(os.chdir, folder),
    ]
    start = functools.partial(os.execve, command[0], list(command), dict(environment))
    vars(sys)["whynan_successor"] = _Successor(tidying, start)  # Python clears `sys` after all other modules.


class _Successor:
    """Its finalizer runs when no module has its globals any more, so it holds all that it needs."""

    def __init__(self, tidying: Sequence[Callable[[], object]], start: Callable[[], object]) -> None:
        self._tidying, self._start = tidying, start
        self._get_process, self._process = os.getpid, os.getpid()
        self._harmless = OSError, ValueError

    def __del__(self) -> None:
        if self._get_process() != self._process:
            return
        for tidy in self._tidying:
            try:
                tidy()
            except self._harmless:  # The program may have closed a stream.
                continue
        self._start()
