"""Starting a program's own processes under whynan too: multiprocessing's, and the ranks it launches."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from whynan.torch_internals.patch_table import Patch
from whynan.torch_internals.patching import Function, Patches
from whynan.torch_internals.processes import (
    is_starting_loader_workers,
    spawned_function,
    swap_spawned_function,
)

Supervisor = Callable[[Callable[[], object]], None]
"""Runs a child's main function, in the child. It must pickle."""

_LAUNCHERS = re.compile(
    r"\b(torchrun|torch\.distributed\.(run|launch)|accelerate launch|deepspeed|mpirun|srun)( |$)"
)
_PLAIN_FLAG = re.compile(r"-[bBdEIOPqRsSuv]+|-[WX].+")


class Parent(Protocol):
    def supervisor(self) -> Supervisor | None:
        """For a process of multiprocessing; None leaves it alone."""

    def command(self) -> list[str]:
        """The words to put between python and the script of a rank."""

    def note_untraced(self, command: str) -> None: ...


@contextlib.contextmanager
def supervised(parent: Parent) -> Iterator[None]:
    patches = Patches()
    patches.wrap(Patch.PROCESS_START, lambda start: lambda process: _start(parent, start, process))
    patches.wrap(Patch.POPEN, lambda start: _rewriting(parent, start))
    try:
        yield
    finally:
        patches.undo()


class _Supervised:
    def __init__(self, supervisor: Supervisor, function: Function) -> None:
        self.supervisor, self.function = supervisor, function

    def __call__(self, *args: Any) -> None:
        self.supervisor(functools.partial(self.function, *args))


def _start(parent: Parent, start: Function, process: Any) -> None:
    # A forked child has its parent's wrapper beneath its own.
    function = spawned_function(process)
    is_done = isinstance(function, _Supervised) or "run" in vars(process)
    if is_done or is_starting_loader_workers() or (supervisor := parent.supervisor()) is None:
        start(process)
    elif function is not None:  # torch's wrapper around it would turn an exception into an exit
        swap_spawned_function(process, _Supervised(supervisor, function))
        start(process)
    else:
        process.run = _Supervised(supervisor, functools.partial(type(process).run, process))
        try:
            start(process)
        finally:
            del process.run


def _rewriting(parent: Parent, start: Function) -> Function:
    signature = inspect.signature(start)

    def start_rewritten(*args: Any, **kwargs: Any) -> None:
        try:
            call = signature.bind(*args, **kwargs)
        except TypeError:
            call = None
        if call is not None and (command := _rewritten(parent, call.arguments)) is not None:
            call.arguments["args"] = command
            args, kwargs = call.args, call.kwargs
        start(*args, **kwargs)

    return start_rewritten


def _rewritten(parent: Parent, arguments: dict[str, Any]) -> list[str] | None:
    """The command that runs a rank under whynan. None for any other process, which is left as it is."""
    given = arguments.get("args")
    words = list(map(str, given)) if isinstance(given, list | tuple) else [str(given)]
    own = os.environ.get("LOCAL_RANK")
    is_rank = (arguments.get("env") or {}).get("LOCAL_RANK", own) != own
    if re.search(r"\bwhynan run\b", text := " ".join(words)):
        return None
    if is_rank and not arguments.get("shell") and (at := _script_position(words)):
        return [*words[:at], *parent.command(), *words[at:]]
    if is_rank or _LAUNCHERS.search(text):
        parent.note_untraced(text)
    return None


def _script_position(words: Sequence[str]) -> int | None:
    """Where the script, or `-m`, stands in a command that runs this very python."""
    if not words or words[0] != sys.executable:
        return None
    at = next((at for at in range(1, len(words)) if not _PLAIN_FLAG.fullmatch(words[at])), None)
    return at if at and (words[at] == "-m" or not words[at].startswith("-")) else None
