"""Computing and differentiating on a new thread, where none of the user's torch settings apply."""

from __future__ import annotations

import _thread
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

import torch
from torch import Tensor

from whynan.torch_internals.dispatch import without_warnings

T = TypeVar("T")


def run_in_clean_thread(work: Callable[[], T]) -> T:
    """Run `work` on a new thread, wait for it, and return its result.

    Dispatch modes, autocast, grad mode and saved-tensor hooks are all per thread, so a new thread has none.
    It is started with `_thread`, because the tracer follows each `threading.Thread`.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            # The caller may be a device's backward thread, which cannot run our backward pass while it waits.
            with torch.autograd.set_multithreading_enabled(False):
                future.set_result(without_warnings(work))
        except BaseException as error:
            future.set_exception(error)

    _thread.start_new_thread(run, ())
    return future.result()


def derivatives(
    result: Tensor, inputs: Sequence[Tensor], gradient: Tensor | None, order: int
) -> list[Tensor]:
    """Return the gradients of `result`, then those of their sum, and so on up to `order`.

    It calls the engine itself, since whynan watches `torch.autograd.grad` for bad values.
    """
    found: list[Tensor] = []
    outputs = [result]
    for remaining in reversed(range(order)):
        outputs = [output for output in outputs if output.requires_grad]
        if not outputs or not inputs:
            break
        seeds = [torch.ones_like(output) if gradient is None else gradient for output in outputs]
        gradients = torch.autograd.Variable._execution_engine.run_backward(
            tuple(outputs), tuple(seeds), True, remaining > 0, tuple(inputs), True, False
        )
        outputs, gradient = [each for each in gradients if each is not None], None
        found += outputs
    return [each.detach() for each in found]
