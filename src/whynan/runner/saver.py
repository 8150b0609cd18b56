"""A thread that saves the report at intervals and on request, whatever the program is doing."""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

PERIOD = 45.0
"""Seconds between saves. It leaves room for a slow write within the minute that is promised."""
PATIENCE = 3.0
"""The most seconds for which a signal or a fork waits for a save."""

_WAKE = b"\0"
LAST = bytes([signal.SIGTERM])
"""Asks for a save, after which `then_end` is called."""


class Saver:
    """Its thread is unknown to `threading`, so the program neither lists it nor waits for it."""

    def __init__(self, save: Callable[[], None], then_end: Callable[[], None]) -> None:
        self._save, self._then_end = save, then_end
        self._inbox, self.door = socket.socketpair()
        """Another process may send `LAST` through this."""
        self.door.setblocking(False)
        self._waiting: deque[_thread.LockType] = deque()
        self._due = time.monotonic() + PERIOD
        self._switch = threading.RLock()
        self._pauses = 1
        self._is_running = False
        self._native_id = 0

    def save_now(self, *, is_last: bool = False) -> None:
        """Ask for a save, and wait for it. A signal handler may call this, since it takes no shared lock."""
        done = _thread.allocate_lock()
        done.acquire()
        if is_last:  # This comes first, so that the thread cannot let us go on before it has seen it.
            self._send(LAST)
        self._waiting.append(done)
        self._send(_WAKE)
        done.acquire(timeout=PATIENCE)

    def resume(self) -> None:
        """Start the thread, for the first time or after `pause`."""
        with self._switch, contextlib.suppress(RuntimeError):  # Python is exiting, or has no thread to spare.
            self._pauses -= 1
            if not (self._pauses or self._is_running):
                with (
                    signals_blocked()
                ):  # The thread inherits the mask, so it takes no signal from the program.
                    _thread.start_new_thread(self._serve, ())
                self._is_running = True

    def pause(self) -> None:
        """End the thread, and wait until the system has let go of it."""
        with self._switch:
            self._pauses += 1
        self._send(_WAKE)
        deadline = time.monotonic() + PATIENCE
        while self._is_alive() and time.monotonic() < deadline:
            time.sleep(0.0001)

    def close(self) -> None:
        """Close the sockets. Call it after `pause`, or in a forked child, which has no such thread."""
        self._inbox.close()
        self.door.close()

    def _is_alive(self) -> bool:
        return self._is_running or os.path.exists(f"/proc/self/task/{self._native_id}")

    def _send(self, message: bytes) -> None:
        with contextlib.suppress(OSError):
            self.door.send(message)

    def _serve(self) -> None:
        self._native_id = _thread.get_native_id()
        try:
            while self._goes_on():
                self._answer(self._receive())
        except BaseException as error:
            self._is_running = False
            if not isinstance(error, OSError):  # The program has closed descriptors that are not its own.
                raise

    def _goes_on(self) -> bool:
        with self._switch:
            self._is_running = not self._pauses
            return self._is_running

    def _receive(self) -> bytes:
        self._inbox.settimeout(max(self._due - time.monotonic(), 0.001))
        try:
            if messages := self._inbox.recv(4096):
                return messages
        except TimeoutError:
            return b""
        raise BrokenPipeError

    def _answer(self, messages: bytes) -> None:
        waiting = [self._waiting.popleft() for _ in range(len(self._waiting))]
        try:
            if waiting or LAST in messages or time.monotonic() >= self._due:
                self._due = time.monotonic() + PERIOD
                self._save()
        finally:
            if LAST in messages:
                self._then_end()
            for done in waiting:
                done.release()


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """Hold back this thread's signals. A thread or a process that it starts meanwhile inherits the mask."""
    if os.name != "posix":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
