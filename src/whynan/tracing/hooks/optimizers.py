"""Around an optimizer step: counting it, checking what it wrote, and following a GradScaler."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from whynan.ops.traits import pseudo_op
from whynan.torch_internals.patching import Function, Patches
from whynan.tracing.alarms import Alarm
from whynan.tracing.hooks.active import active_mode, while_tracing
from whynan.tracing.hooks.weights import Subject, check_state, harms_a_weight, named
from whynan.tracing.mode import TracingMode, optimizer_depth

COLLAPSED_SCALE = 2.0**-6
"""Below this a GradScaler is no longer backing off; it is chasing an overflow that no scale cures."""


@contextlib.contextmanager
def hooked(patches: Patches) -> Iterator[None]:
    patches.wrap(torch.amp.GradScaler, "scale", _scale)
    patches.wrap(torch.amp.GradScaler, "update", _update_scale)
    with register_optimizer_step_pre_hook(_before_step), register_optimizer_step_post_hook(_after_step):
        yield


def is_closure(argument: object) -> bool:
    """For an argument of `optimizer.step`. Some optimizers are handed the model, which is callable too."""
    return callable(argument) and not isinstance(argument, torch.nn.Module)


def has_closure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Given a step hook's arguments, of which the first is the optimizer."""
    return any(map(is_closure, (*args[1:], *kwargs.values())))


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (mode := active_mode()) and optimizer_depth() == 1:
        mode.stepping = True
        mode.has_closure = has_closure(args, kwargs)


def _after_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if (mode := active_mode()) is None or optimizer_depth() > 1:
        return
    tracer = mode.tracer
    mode.stepping = False
    mode.failed_updates.clear()
    tracer.step += 1
    if tracer.weights_checked_at != tracer.bad_results:
        tracer.weights_checked_at = tracer.bad_results
        tracer.suspects.clear()
        check_state(mode, "parameter", _written_by(mode, optimizer), harms_a_weight)


def _written_by(mode: TracingMode, optimizer: Optimizer) -> Iterator[tuple[Tensor, Subject]]:
    parameters = [named(mode, parameter) for group in optimizer.param_groups for parameter in group["params"]]
    yield from parameters
    for parameter, subject in parameters:
        for key, state in optimizer.state.get(parameter, {}).items():
            if isinstance(state, Tensor):
                yield state, lambda key=key, subject=subject: f"the optimizer's {key} for {subject()}"  # type: ignore[misc]


@while_tracing
def _scale(mode: TracingMode, scale: Function, scaler: Any, *args: Any, **kwargs: Any) -> Any:
    mode.tracer.scaling.active |= scaler.is_enabled()
    return scale(scaler, *args, **kwargs)


@while_tracing
def _update_scale(mode: TracingMode, update: Function, scaler: Any, *args: Any, **kwargs: Any) -> None:
    update(scaler, *args, **kwargs)
    scaling = mode.tracer.scaling
    flows, scaling.flows, scaling.active = scaling.flows, [], False
    scaling.skips = scaling.skips + 1 if flows else 0
    if flows and (scale := scaler.get_scale()) < COLLAPSED_SCALE:
        text = (
            f"the GradScaler's scale collapsed to {scale:.3g}, after {scaling.skips} skipped steps in a row"
        )
        mode.tracer.sound(Alarm("scale", text, mode.site(pseudo_op("update"), sys._getframe()), tuple(flows)))
