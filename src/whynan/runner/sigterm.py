"""Saving the report on SIGTERM, while the program sees only its own handling of that signal.

A handler of ours must not show: Lightning, for one, calls any handler that it finds, and a process that it
meant to keep alive would die in ours. So `signal` answers with what the program has set, and behind that:

    the program has set      what is really installed
    a handler                a save, and then that handler
    SIG_IGN                  SIG_IGN, which its subprocesses inherit
    SIG_DFL                  a save, and then death by SIGTERM

Python runs a handler only when the main thread is between two instructions. So in the last case the wakeup
descriptor tells the watchdog too, and the saver's thread does the work. If the program has a wakeup
descriptor of its own, that cannot be done, and SIG_DFL stays installed.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from whynan.runner.saver import PATIENCE, Saver, signals_blocked
from whynan.torch_internals.patch_table import Patch
from whynan.torch_internals.patching import Function, Patches

_NO_DESCRIPTOR = -1


def can_take_over() -> bool:
    """Return whether this thread may set handlers, and no C library has one for SIGTERM."""
    if os.name != "posix" or threading.current_thread() is not threading.main_thread():
        return False
    installed = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    known = signal.getsignal(signal.SIGTERM)
    return known is not None and not (known == signal.SIG_DFL and installed(signal.SIGTERM))


def die_of_sigterm() -> None:
    """End this process as SIGTERM does by default. Unlike `signal.signal`, this works on any thread."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
    prototype(("PyOS_setsig", ctypes.pythonapi))(signal.SIGTERM, None)
    os.kill(os.getpid(), signal.SIGTERM)


class _AfterSaving:
    """Stands for the program's handler, which Python then calls with no frame of ours beneath it."""

    def __init__(self, saver: Saver, handler: Function) -> None:
        self._saver, self._handler = saver, handler

    @property
    def __call__(self) -> Function:
        self._saver.save_now()
        return self._handler


class SigtermHandling:
    """Make it and close it on the main thread. It raises OSError if the watchdog cannot be started."""

    def __init__(self, saver: Saver) -> None:
        self._saver = saver
        self._watchdogs_end, self._wakeup = _start_watchdog(saver.door)
        self._set_handler, self._set_wakeup = _signal.signal, signal.set_wakeup_fd
        self._handler: Any = _signal.getsignal(signal.SIGTERM)
        """The handler that the program believes to be installed."""
        self._has_wakeup = False
        self._is_open = True
        self._patches = Patches()
        self._patches.wrap(Patch.SET_HANDLER, self._setting_handler)
        self._patches.wrap(Patch.GET_HANDLER, self._getting_handler)
        self._patches.wrap(Patch.SET_WAKEUP, self._setting_wakeup)
        self._install()

    def close(self) -> None:
        """Leave the program's own handling in place. The watchdog then ends."""
        self._is_open = False
        self._install()
        self._patches.undo()
        self._wakeup.close()
        self._watchdogs_end.close()

    def _install(self) -> None:
        handler = self._handler
        wants_wakeup = self._is_open and not callable(handler) and handler == signal.SIG_DFL
        if wants_wakeup and self._take_wakeup():
            self._set_handler(signal.SIGTERM, self._save_and_die)
            return
        is_wrapped = self._is_open and callable(handler)
        self._set_handler(signal.SIGTERM, _AfterSaving(self._saver, handler) if is_wrapped else handler)
        if self._has_wakeup:
            self._has_wakeup = False
            self._give_back(self._set_wakeup(_NO_DESCRIPTOR))

    def _take_wakeup(self) -> bool:
        """Have the watchdog told of each signal, unless the program has a wakeup descriptor."""
        before = self._set_wakeup(self._wakeup.fileno(), warn_on_full_buffer=False)
        self._has_wakeup = not self._give_back(before)
        return self._has_wakeup

    def _give_back(self, descriptor: int) -> bool:
        """Put back a wakeup descriptor if it is the program's, and return whether it is."""
        if descriptor in (_NO_DESCRIPTOR, self._wakeup.fileno()):
            return False
        with contextlib.suppress(OSError, ValueError):  # The program has closed it.
            self._set_wakeup(descriptor)
        return True

    def _save_and_die(self, *_: object) -> None:
        try:
            self._saver.save_now(is_last=True)
        finally:
            die_of_sigterm()

    def _setting_handler(self, set_handler: Function) -> Function:
        def wrapper(number: Any, handler: Any, /) -> Any:
            replaced = set_handler(number, handler)  # This refuses a wrong handler or thread.
            if number == signal.SIGTERM and self._is_open:
                replaced, self._handler = self._handler, handler
                self._install()
            return replaced

        return wrapper

    def _getting_handler(self, get_handler: Function) -> Callable[[Any], Any]:
        return lambda number: (
            self._handler if number == signal.SIGTERM and self._is_open else get_handler(number)
        )

    def _setting_wakeup(self, set_wakeup: Function) -> Function:
        def wrapper(descriptor: int, /, **options: Any) -> Any:
            replaced = set_wakeup(descriptor, **options)
            if not self._is_open:
                return replaced
            was_ours, self._has_wakeup = self._has_wakeup, False
            if was_ours and descriptor != _NO_DESCRIPTOR:
                self._set_handler(signal.SIGTERM, self._handler)
            elif descriptor == _NO_DESCRIPTOR and not callable(self._handler):
                self._install()
            return _NO_DESCRIPTOR if replaced == self._wakeup.fileno() else replaced

        return wrapper


def _start_watchdog(door: socket.socket) -> tuple[socket.socket, socket.socket]:
    """Return the watchdog's end of a connection, and ours. Keeping both open spares us a SIGPIPE."""
    theirs, ours = socket.socketpair()
    ours.setblocking(False)
    script = str(Path(__file__).with_name("watchdog.py"))
    with signals_blocked():  # A scheduler sends its signal to every process of the job.
        subprocess.run(
            [sys.executable, "-I", "-S", script, str(os.getpid()), str(PATIENCE + 1)],
            stdin=theirs.fileno(),
            stdout=door.fileno(),
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )
    return theirs, ours
