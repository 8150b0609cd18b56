"""Staying out of torch.compile's way, and running compiled functions eagerly for a while."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame

from whynan.torch_internals.import_hook import after_imports
from whynan.torch_internals.patch_table import Patch
from whynan.torch_internals.patching import Function, Patches, replaced

_F = TypeVar("_F", bound=Function)
_EVAL_FRAME = "torch._dynamo.eval_frame"
# torch.cond and flex_attention compile their own bodies, and do not work otherwise.
_NEED_COMPILING = (
    "torch._higher_order_ops",
    "torch.nn.attention.flex_attention",
    "torch.export",
    "torch._export",
)


@contextlib.contextmanager
def eager_execution(on_eager_call: Callable[[], None]) -> Iterator[None]:
    """Make `torch.compile` a no-op. Dynamo takes a second to import, so this waits until it is used."""
    with contextlib.ExitStack() as undo:
        patches = Patches()
        undo.callback(patches.undo)
        eager = False

        def notice() -> None:
            if _is_eager():
                on_eager_call()

        def go_eager() -> None:
            nonlocal eager
            if not eager:
                eager = True
                undo.enter_context(_stance("force_eager"))
                _on_compiled_call(patches, notice)

        def around_compile(compile_: Function) -> Function:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                compiled = compile_(*args, **kwargs)
                if sys._getframe(1).f_globals.get("__name__", "").startswith(_NEED_COMPILING):
                    return _stance("default")(compiled)
                if torch.compile.__code__ is wrapper.__code__:
                    go_eager()
                return compiled

            return wrapper

        patches.wrap(Patch.COMPILE, around_compile)
        if _EVAL_FRAME in sys.modules:
            go_eager()
        yield


def compiling_again() -> contextlib.AbstractContextManager[None]:
    """Suspend `eager_execution`. In torch 2.9, a strict export obeys its stance and captures nothing."""
    return _stance("default") if _is_eager() else contextlib.nullcontext()


def _is_eager() -> bool:
    return _EVAL_FRAME in sys.modules and sys.modules[_EVAL_FRAME]._stance.stance == "force_eager"


@contextlib.contextmanager
def _stance(name: str) -> Iterator[None]:
    # The public set_stance refuses to run inside a compiled function, where a replay may start.
    with replaced(Patch.STANCE, Patch.STANCE.owner.DynamoStance(name)):
        yield


def _on_compiled_call(patches: Patches, notice: Callable[[], None]) -> None:
    """Call `notice` whenever a function made by `torch.compile` is entered, whatever the stance."""
    if not hasattr(Patch.COMPILED_CALL.owner, Patch.COMPILED_CALL.attribute):
        return

    def wrap(original: Function) -> Function:
        def callback_from_stance(callback: Any) -> Any:
            if callback:  # None for a function that is merely excluded from compilation
                notice()
            return original(callback)

        return callback_from_stance

    patches.wrap(Patch.COMPILED_CALL, wrap)


@contextlib.contextmanager
def noticing_compiled_calls(notice: Callable[[], None]) -> Iterator[None]:
    """Call `notice` as a compiled function is entered, before that saves the dispatcher's state."""

    def wrap(original: Function) -> Function:
        def enter() -> Any:
            if sys._getframe(1).f_code.co_name == "compile_wrapper":
                notice()
            return original()

        return enter

    patches = Patches()
    try:
        with after_imports({_EVAL_FRAME: lambda _: patches.wrap(Patch.COMPILED_ENTRY, wrap)}):
            yield
    finally:
        patches.undo()


def never_compiled(function: _F) -> _F:
    """Keep torch.compile out of a function and all that it calls.

    Unlike `torch.compiler.disable`, this adds no wrapper, so it costs nothing in each step.
    """
    return _skip(function, eval_frame._FrameAction.SKIP)


def passing_through(function: _F) -> _F:
    """Keep torch.compile out of a function, though not out of those that it calls."""
    return _skip(function, eval_frame._FrameAction.DEFAULT)


def only_inlined(function: _F, for_callees: Any = eval_frame._FrameAction.DEFAULT) -> _F:
    """Let torch.compile inline a function, but never compile it by itself."""
    strategy = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, for_callees)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def _skip(function: _F, for_callees: Any) -> _F:
    only_inlined(function, for_callees)
    function._torchdynamo_disable = True  # type: ignore[attr-defined]  # or a caller would inline it
    return function


def inside_compiled_call() -> bool:
    """Return whether a function made by `torch.compile` is running, whatever the stance."""
    return any(
        frame.f_code.co_name == "compile_wrapper" and frame.f_globals["__name__"] == _EVAL_FRAME
        for frame, _ in traceback.walk_stack(None)
    )
