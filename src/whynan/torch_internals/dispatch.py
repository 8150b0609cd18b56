"""The dispatcher: entering a mode, hiding ops from it, and running an op as plain torch would."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

import torch
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode

T = TypeVar("T")

mode_count = torch._C._len_torch_dispatch_stack
_mode_at = torch._C._get_dispatch_stack_at
_push = torch._C._push_on_torch_dispatch_stack
_set_excluded = torch._C._dispatch_tls_set_dispatch_key_excluded
_EXPORT_MODES = tuple(torch._C._TorchDispatchModeKey.__members__.values())
_PRIVATE_GUARDS: tuple[Any, ...] = (torch._C._DisableFuncTorch, torch._C.DisableTorchFunction)
_CONJUGATE, _NEGATIVE, _ZERO = DispatchKey.Conjugate, DispatchKey.Negative, DispatchKey.ZeroTensor

is_redispatching: Callable[[], bool] = getattr(torch._C, "_peek_should_skip_torch_function", bool)
"""Whether `torch.overrides.redispatch_function` has set its flag, which nearly any torch call uses up."""


class ThreadMode(TorchDispatchMode):
    """A mode that belongs to one thread. `with mode:` would set flags for the whole process."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # spares the import of dynamo and a wrapper per op; needs the method below

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def push(self) -> None:  # type: ignore[override]
        _push(self)

    def remove(self) -> None:
        """Leave this thread's stack, from wherever in it this mode stands."""
        above = []
        while any(_mode_at(index) is self for index in range(mode_count())):
            above.append(torch._C._pop_torch_dispatch_stack(None))
        for mode in reversed(above[:-1]):
            _push(mode)


class Mode(ThreadMode):
    """A tracer's mode. The functions below treat any other as the program's own."""


def innermost_mode() -> Any:
    """The last `Mode` pushed on this thread, or None. A handler does not see its own mode."""
    for index in range(mode_count() - 1, -1, -1):
        if isinstance(mode := _mode_at(index), Mode):
            return mode
    return None


def has_other_modes() -> bool:
    """Return whether a mode that is not whynan's is active."""
    return any(not isinstance(_mode_at(index), Mode) for index in range(mode_count()))


class untraced:
    """Hide this thread's ops from the tracer.

    A signal handler may raise between any two steps here. So each step is undone by looking at what was
    done, and `recover_mode` finishes a block whose `__exit__` never began.
    """

    __slots__ = ("_depth", "_frame", "_grad_was_enabled", "_guards", "_modes", "_outer")
    is_private = False
    """Whether to hide the block from torch.func transforms and from every `__torch_function__` too."""

    def __enter__(self) -> None:
        self._grad_was_enabled, self._depth = torch.is_grad_enabled(), mode_count()
        self._modes: list[Any] = []
        self._guards: list[Any] = []
        if not (self._depth or self.is_private):
            return
        modes = [_mode_at(index) for index in range(self._depth)]
        self._modes = list(itertools.dropwhile(lambda mode: not isinstance(mode, Mode), modes))
        self._frame: FrameType | None = sys._getframe(1)
        self._outer = _hiding.block
        try:
            if self._modes:
                _hiding.block = self
            if self.is_private:
                for kind in _PRIVATE_GUARDS:
                    self._guards += [guard := kind()]  # Unlike a call, this lets no signal handler run.
                    guard.__enter__()
            for _ in self._modes:
                torch._C._pop_torch_dispatch_stack(None)
        except BaseException:
            self._restore()
            raise

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        try:
            if kind is not None:  # It may have cut the exit of a `no_grad` short.
                torch._C._set_grad_enabled(self._grad_was_enabled)
            self._restore()
        except BaseException:
            self._restore()
            raise

    def _restore(self) -> None:
        if self._modes:
            for mode in self._modes[max(len(self._modes) - (self._depth - mode_count()), 0) :]:
                _push(mode)
            _hiding.block, self._modes = self._outer, []
        while self._guards:
            self._guards[-1].__exit__(None, None, None)
            del self._guards[-1]
        self._frame = None


class _Hiding(threading.local):
    block: untraced | None = None
    """The innermost block that has taken modes off this thread's stack."""


_hiding = _Hiding()


def recover_mode() -> Any:
    """Return `innermost_mode()`, after putting back a mode that an interrupted `untraced` left hidden."""
    block = _hiding.block
    if block is not None and not _is_running(block._frame):
        block._restore()
    return innermost_mode()


def _is_running(frame: FrameType | None) -> bool:
    is_generator = frame is not None and frame.f_code.co_flags & inspect.CO_GENERATOR
    return bool(is_generator) or any(each is frame for each, _ in traceback.walk_stack(sys._getframe()))


@contextlib.contextmanager
def stepped_aside() -> Iterator[None]:
    """Take whynan's modes off this thread's stack. Unlike `untraced`, this leaves the program's own on."""
    taken: list[Any] = []
    while innermost_mode() is not None:
        taken.insert(0, torch._C._pop_torch_dispatch_stack(None))
    others = [mode for mode in taken if not isinstance(mode, Mode)]
    for mode in others:
        _push(mode)
    try:
        yield
    finally:
        for _ in others:
            torch._C._pop_torch_dispatch_stack(None)
        for mode in taken:
            _push(mode)


def match_keys_to_modes() -> None:
    """Route ops to Python if a mode is on this thread's stack, and only then.

    Pushing and popping do that too, but a block that restores the dispatcher's state undoes it.
    """
    for key in (DispatchKey.Python, DispatchKey.PythonTLSSnapshot):
        torch._C._dispatch_tls_set_dispatch_key_included(key, mode_count() > 0)


def is_exporting() -> bool:
    """Return whether this thread's ops are being recorded into a graph, or run on fake tensors."""
    if torch._C._is_tracing():
        return True
    return mode_count() > 0 and any(map(torch._C._get_dispatch_mode, _EXPORT_MODES))


def restore_lazy_keys() -> None:
    """Let lazily conjugated, negated and zero tensors work until the running handler returns.

    A handler runs with these keys excluded, which silently corrupts complex `pinv` and others.
    """
    _set_excluded(_CONJUGATE, False)
    _set_excluded(_NEGATIVE, False)
    _set_excluded(_ZERO, False)


def restore_version_counting() -> None:
    """Let in-place foreach ops bump version counters until the running handler returns."""
    _set_excluded(DispatchKey.ADInplaceOrView, False)


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Torch as it is at the top of a script, for experiments made from inside a handler or a hook."""
    with untraced(), contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        excluded = torch._C._dispatch_tls_local_exclude_set()
        for key in (DispatchKey.ADInplaceOrView, _CONJUGATE, _NEGATIVE, _ZERO):
            excluded = excluded.remove(key)
        stack.enter_context(
            torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)
        )
        stack.enter_context(torch._C._DisableFuncTorch())
        stack.enter_context(torch._C._DisableAutocast())
        stack.enter_context(torch._C.DisableTorchFunction())
        if torch._C._autograd._top_saved_tensors_default_hooks(False):  # a checkpoint counts what is saved
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach))
        yield


def has_wrapper(types: tuple[type, ...]) -> bool:
    """Whether a subclass such as DTensor should take the op, so that its local ops arrive instead."""
    return any(
        kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__  # type: ignore[attr-defined]
        for kind in types
    )


def without_warnings(work: Callable[[], T]) -> T:
    """Operators print their C++ warnings directly, unless a tensor method further out collects them."""
    results: list[T] = []

    def once(_: float) -> float:
        results.append(work())
        return 0

    with warnings.catch_warnings(action="ignore"):
        torch.zeros(1, device="cpu").apply_(once)
    return results[0]
