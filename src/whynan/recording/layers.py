"""Naming the layer that each of an optimizer's parameters belongs to."""

from __future__ import annotations

import gc
import itertools
import math
import sys
import time
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from whynan.models import plain_path, unwrapped
from whynan.results.history import MAX_LAYERS
from whynan.torch_internals.training import is_constructed


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class LayerNames:
    """Names layers from the given models, or else from whichever live modules own the parameters."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        self._models = [weakref.ref(model) for model in models]
        self._given = bool(self._models)
        self._next_search = -math.inf
        self._searches = 0

    def of(self, parameters: Sequence[Tensor]) -> dict[int, str]:
        """At most MAX_LAYERS names, by the id of each parameter, in the model's order."""
        wanted = {id(parameter) for parameter in parameters}
        paths = _paths([model for held in self._models if (model := held()) is not None], wanted)
        unowned = any(isinstance(p, nn.Parameter) and id(p) not in paths for p in parameters)
        if unowned and not self._given and time.monotonic() >= self._next_search:
            paths = _paths(self._search(), wanted)
        for index, parameter in enumerate(parameters):
            if id(parameter) not in paths:
                paths[id(parameter)] = (_variable(parameter) or f"parameter {index}",)
        return _group(paths)

    def _search(self) -> list[nn.Module]:
        started = time.monotonic()
        models = outermost_modules()
        self._models = [weakref.ref(model) for model in models]
        self._searches += 1
        if self._searches >= 8:  # a program that makes an optimizer per batch must not pay for each
            self._next_search = started + 50 * (time.monotonic() - started)
        return models


def outermost_modules() -> list[nn.Module]:
    """Every live module that is no part of another. This searches the heap, so it is slow."""
    classes, unvisited = set(), [nn.Module]
    while unvisited:
        classes.add(kind := unvisited.pop())
        unvisited += type.__subclasses__(kind)
    # One call into C: no other thread runs while its half-built objects are listed, and no proxy is woken.
    heap: list[Any] = []
    fill, release = map(heap.extend, map(gc.get_objects, [None])), map(list.clear, [heap])
    pick = itertools.compress(heap, map(classes.__contains__, map(type, heap)))
    found: list[Any] = list(itertools.chain(fill, pick, release))[1:-1]
    modules = [module for module in found if is_constructed(module)]
    inner = {id(child) for module in modules for child in nn.Module.children(module)}
    return [module for module in modules if id(module) not in inner]


def _variable(value: object) -> str | None:
    """The script's or the notebook's own name for `value`, if it is a global there."""
    variables = list(getattr(sys.modules.get("__main__"), "__dict__", {}).items())
    return next((name for name, held in variables if held is value and name[:1] != "_"), None)


def _name(model: nn.Module) -> str:
    return _variable(model) or type(model).__name__


def _paths(models: list[nn.Module], wanted: set[int]) -> dict[int, tuple[str, ...]]:
    owned = [(model, paths) for model in map(unwrapped, models) if (paths := _own_paths(model, wanted))]
    owners: list[tuple[nn.Module, dict[int, tuple[str, ...]]]] = []
    covered: set[int] = set()
    for model, paths in sorted(owned, key=lambda pair: -len(pair[1])):
        if not covered.issuperset(paths):
            owners.append((model, paths))
            covered.update(paths)
    if len(owners) == 1:
        return owners[0][1]
    result: dict[int, tuple[str, ...]] = {}
    kinds = [_name(model) for model, _ in owners]
    for index, (kind, (_, paths)) in enumerate(zip(kinds, owners, strict=True)):
        prefix = kind if kinds.count(kind) == 1 else f"{kind}#{kinds[: index + 1].count(kind)}"
        for key, path in paths.items():
            result.setdefault(key, (prefix,) if path == (kind,) else (prefix, *path))
    return result


def _own_paths(model: nn.Module, wanted: set[int]) -> dict[int, tuple[str, ...]]:
    paths = {}
    is_leaf = next(nn.Module.children(model), None) is None
    for name, parameter in nn.Module.named_parameters(model):
        if id(parameter) in wanted:
            parts = tuple(plain_path(name).split("."))
            is_layer = is_leaf and parts[-1].startswith(("weight", "bias"))
            paths[id(parameter)] = parts[:-1] or ((_name(model),) if is_layer else parts)
    return paths


def _group(paths: dict[int, tuple[str, ...]]) -> dict[int, str]:
    """Cut the paths short, and then join neighbours, until few enough remain."""
    depth = max(map(len, paths.values()), default=1)

    def layers(depth: int) -> list[tuple[str, ...]]:
        return list(dict.fromkeys(path[:depth] for path in paths.values()))

    while depth > 1 and len(layers(depth)) > MAX_LAYERS and len(layers(depth - 1)) > MAX_LAYERS // 8:
        depth -= 1
    fine, names = layers(depth), {}
    size = math.ceil(len(fine) / MAX_LAYERS) or 1
    for start in range(0, len(fine), size):
        run = fine[start : start + size]
        ends = dict.fromkeys(".".join(path) for path in (run[0], run[-1]))
        names.update(dict.fromkeys(run, " to ".join(ends)))
    return {key: names[path[:depth]] for key, path in paths.items()}
