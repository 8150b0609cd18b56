"""Reading and rewinding a training step's state, and staying out of torch.compile's way."""

from __future__ import annotations

import copy
import sys
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from whynan.torch_internals.patching import Function, Patches

_F = TypeVar("_F", bound=Function)
_HOOK_KEY: Any = "whynan"


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's live table of buffers, which is far quicker to read than `named_buffers`."""
    return module._buffers


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """`copy_` for each pair, in one kernel where the device has one."""
    torch._foreach_copy_(targets, sources)


def save_scaler(scaler: GradScaler) -> Callable[[], None]:
    """A function that puts the scaler back as it is now, even from the middle of a step."""
    saved = copy.deepcopy((scaler._scale, scaler._growth_tracker, scaler._per_optimizer_states))

    def restore() -> None:
        scaler._scale, scaler._growth_tracker, scaler._per_optimizer_states = saved

    return restore


def on_compiled_call(patches: Patches, notice: Callable[[], None]) -> None:
    """Call `notice` whenever a function made by `torch.compile` is entered, whatever the stance."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    if not hasattr(frames, "_callback_from_stance"):
        return

    def wrap(original: Function) -> Function:
        def callback_from_stance(callback: Any) -> Any:
            if callback:  # None for a function that is merely excluded from compilation
                notice()
            return original(callback)

        return callback_from_stance

    patches.wrap(frames, "_callback_from_stance", wrap)


def never_compiled(function: _F) -> _F:
    """Keep torch.compile out of a function and all that it calls.

    Unlike `torch.compiler.disable`, this adds no wrapper, so it costs nothing in each step.
    """
    return _skip(function, eval_frame._FrameAction.SKIP)


def passing_through(function: _F) -> _F:
    """Keep torch.compile out of a function, though not out of those that it calls."""
    return _skip(function, eval_frame._FrameAction.DEFAULT)


def _skip(function: _F, for_callees: Any) -> _F:
    strategy = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, for_callees)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    function._torchdynamo_disable = True  # type: ignore[attr-defined]  # or a caller would inline it
    return function


@passing_through
def swap_compiler(compiler: Any) -> Any:
    """Set what compiles this thread's next calls, or None for nothing, and return what did until now.

    Call it from a `passing_through` function: leaving a `never_compiled` one would undo it.
    """
    return eval_frame.set_eval_frame(compiler)


def inside_compiled_call() -> bool:
    """Whether a function made by `torch.compile` is running, whatever the stance."""
    return any(
        frame.f_code.co_name == "compile_wrapper"
        and frame.f_globals["__name__"] == "torch._dynamo.eval_frame"
        for frame, _ in traceback.walk_stack(None)
    )


def add_step_hooks(optimizer: Optimizer, before: Function, after: Function) -> None:
    """Always under the same key: a compiled optimizer would compile again for each new handle."""
    optimizer._optimizer_step_pre_hooks[_HOOK_KEY] = before
    optimizer._optimizer_step_post_hooks[_HOOK_KEY] = after


def remove_step_hooks(optimizer: Optimizer) -> None:
    optimizer._optimizer_step_pre_hooks.pop(_HOOK_KEY, None)
    optimizer._optimizer_step_post_hooks.pop(_HOOK_KEY, None)
