"""Giving each call the same modules and the same random numbers, and leaving both as they were."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import random
import threading
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from whynan.events.listener import Listener
from whynan.events.subscriptions import subscribed
from whynan.probing.bounds import is_searchable
from whynan.torch_internals.dispatch import plain_torch
from whynan.watching.snapshot import RandomState
from whynan.weak_maps import WeakMap


class LazyModuleError(ValueError):
    """It is no refusal by the function, so the search lets it through."""


class _SavedModule:
    """A module's own attributes, the entries of its lists and dicts, and the values of its tensors."""

    def __init__(self, module: nn.Module) -> None:
        self._attributes = dict(vars(module))
        tables = (each for each in self._attributes.values() if type(each) in (list, dict, OrderedDict, set))
        self._tables = [(table, copy.copy(table)) for table in tables]
        held = (*module.parameters(recurse=False), *module.buffers(recurse=False), *vars(module).values())
        tensors = [each for each in held if isinstance(each, Tensor)]
        if any(map(nn.parameter.is_lazy, tensors)):
            raise LazyModuleError(f"calling {type(module).__name__} would initialize it; call it once first")
        self._gradients = [(each, each.grad) for each in tensors if each.is_leaf and each.requires_grad]
        tensors += [gradient for _, gradient in self._gradients if gradient is not None]
        self._values = [(each, each.data, each.detach().clone()) for each in tensors if is_searchable(each)]

    def restore(self, module: nn.Module) -> None:
        _refill(vars(module), self._attributes)
        for table, entries in self._tables:
            if table or entries:
                _refill(table, entries)
        for tensor, memory, values in self._values:
            if tensor.data_ptr() != memory.data_ptr() or tensor.shape != memory.shape:
                tensor.data = memory
            if not torch.equal(memory, values):  # A constant may be a view that cannot be written.
                with torch.inference_mode(memory.is_inference()):
                    memory.copy_(values)
        for tensor, gradient in self._gradients:
            if tensor.grad is not gradient:
                tensor.grad = gradient


def _refill(table: Any, entries: Any) -> None:
    table.clear()
    (table.extend if isinstance(table, list) else table.update)(entries)


class StartingState(Listener):
    """Saves each module before its first call, since a function need not say which ones it uses."""

    hears_ignored_code = True

    def __init__(self, function: Any, inputs: Iterable[Any], tensors: Iterable[Tensor], seed: int) -> None:
        self._thread, self._seed = threading.get_ident(), seed
        self._saved: WeakMap[nn.Module, _SavedModule] = WeakMap()
        modules = [each for each in (*_held_by(function), *inputs) if issubclass(type(each), nn.Module)]
        for module in modules:
            self._save(module)
        tensors = (*tensors, *(weight for module in modules for weight in module.parameters()))
        self._devices = {each.device for each in tensors if not (each.is_cpu or each.is_meta)}

    def _save(self, model: nn.Module) -> None:
        for module in model.modules():
            if module not in self._saved:
                self._saved[module] = _SavedModule(module)

    def enter_module(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if module not in self._saved and threading.get_ident() == self._thread:
            with plain_torch():
                self._save(module)

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Put the modules and the global generators back when the block ends."""
        with contextlib.ExitStack() as stack:
            stack.callback(RandomState(self._devices).restore)
            stack.callback(self._restore_modules)
            stack.enter_context(subscribed(self))
            random.seed(self._seed)
            np.random.seed(self._seed)
            torch.default_generator.manual_seed(
                self._seed
            )  # `torch.manual_seed` would seed idle devices too.
            self._seeded = RandomState(self._devices)
            for device in self._devices:
                self._seeded.devices[device] = torch.Generator(device).manual_seed(self._seed).get_state()
            yield

    def reset(self) -> None:
        self._restore_modules()
        self._seeded.restore()

    def _restore_modules(self) -> None:
        for module, saved in self._saved.items():
            saved.restore(module)

    def has_drawn(self) -> bool:
        """Return whether torch has given out random numbers since the last `reset`."""
        now, then = RandomState(self._devices), self._seeded
        pairs = [(now.torch, then.torch), *((now.devices[each], then.devices[each]) for each in now.devices)]
        return not all(torch.equal(*pair) for pair in pairs)


def _held_by(function: Any) -> list[Any]:
    """Return the function and what it refers to by name. It may use a module's methods without calling it."""
    if isinstance(function, functools.partial):
        return [*_held_by(function.func), *function.args, *function.keywords.values()]
    if inspect.ismethod(function):
        return [function.__self__]
    if inspect.isfunction(function):
        with contextlib.suppress(ValueError):  # One of its closure's variables has no value yet.
            named = inspect.getclosurevars(function)
            return [*named.nonlocals.values(), *named.globals.values()]
    return [function]
