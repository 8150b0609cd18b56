"""Running compiled functions eagerly for a while, and leaving them compiled afterwards."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from whynan.torch_internals.patching import Function, Patches

_EVAL_FRAME = "torch._dynamo.eval_frame"
# torch.cond and flex_attention compile their own bodies, and do not work otherwise.
_NEED_COMPILING = (
    "torch._higher_order_ops",
    "torch.nn.attention.flex_attention",
    "torch.export",
    "torch._export",
)


@contextlib.contextmanager
def eager_execution(on_compiled_call: Callable[[], None]) -> Iterator[None]:
    """Make `torch.compile` a no-op. Dynamo takes a second to import, so this waits until it is used."""
    with contextlib.ExitStack() as undo:
        patches = Patches()
        undo.callback(patches.undo)
        eager = False

        def noticing(choose: Function) -> Function:
            def wrapper(callback: Any) -> Any:
                if callback and sys.modules[_EVAL_FRAME]._stance.stance == "force_eager":
                    on_compiled_call()
                return choose(callback)

            return wrapper

        def go_eager() -> None:
            nonlocal eager
            if not eager:
                eager = True
                undo.enter_context(_stance("force_eager"))
                patches.wrap(sys.modules[_EVAL_FRAME], "_callback_from_stance", noticing)

        def around_compile(compile_: Function) -> Function:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                compiled = compile_(*args, **kwargs)
                if sys._getframe(1).f_globals.get("__name__", "").startswith(_NEED_COMPILING):
                    return _stance("default")(compiled)
                if torch.compile.__code__ is wrapper.__code__:
                    go_eager()
                return compiled

            return wrapper

        patches.wrap(torch, "compile", around_compile)
        if _EVAL_FRAME in sys.modules:
            go_eager()
        yield


@contextlib.contextmanager
def _stance(name: str) -> Iterator[None]:
    # The public set_stance refuses to run inside a compiled function, where a replay may start.
    from torch._dynamo import eval_frame

    before, eval_frame._stance = eval_frame._stance, eval_frame.DynamoStance(name)
    try:
        yield
    finally:
        eval_frame._stance = before
