"""Models: looking inside their wrappers, naming what they hold, and finding them."""

from __future__ import annotations

import gc
import itertools
import math
import time
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from whynan.torch_internals.entry_points import WRAPPER_ATTRIBUTES
from whynan.torch_internals.training import is_constructed

T = TypeVar("T")
FREE_SEARCHES = 8
SEARCH_SHARE = 0.02
"""After FREE_SEARCHES, searching the heap gets this share of the time. Programs may make many optimizers."""


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the user's module inside DDP, DataParallel and compile wrappers."""
    children = dict(module.named_children())
    parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    for name in ("module",) if parallel else WRAPPER_ATTRIBUTES:
        if name in children:
            return unwrapped(children[name])
    return module


def plain_path(path: str) -> str:
    """Return a module's or a tensor's path without the parts that wrappers add."""
    return ".".join(part for part in path.split(".") if part not in WRAPPER_ATTRIBUTES)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def optimizer_state(optimizer: Optimizer, weight: Tensor) -> dict[str, Tensor]:
    """Return the tensors that an optimizer keeps for a weight element by element, such as `exp_avg`."""
    state = optimizer.state.get(weight, {}).items()
    return {key: t for key, t in state if isinstance(t, Tensor) and t.shape == weight.shape and key != "step"}


def steps_made(optimizer: Optimizer) -> int:
    """Return the count that an optimizer such as Adam keeps of its updates, or 0 if it keeps none."""
    holders = (
        each for each in (*optimizer.state.values(), *optimizer.param_groups) if isinstance(each, dict)
    )
    counts = (holder.get("step") for holder in holders)
    numbers = (
        float(c) for c in counts if isinstance(c, int | float) or (isinstance(c, Tensor) and not c.dim())
    )
    return int(max(filter(math.isfinite, numbers), default=0))


def named_weights(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield a model's parameters by their paths, leaving out wrappers' names and lazy tensors."""
    return _named(nn.Module.named_parameters(unwrapped(model)))


def named_buffers(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return _named(nn.Module.named_buffers(unwrapped(model)))


def _named(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    return ((plain_path(name), tensor) for name, tensor in tensors if not nn.parameter.is_lazy(tensor))


def live_instances(kind: type[T]) -> list[T]:
    """Return every live instance of a class or its subclasses. This searches the heap, so it is slow."""
    classes, unvisited = set(), [kind]
    while unvisited:
        classes.add(each := unvisited.pop())
        unvisited += type.__subclasses__(each)
    # The list of all objects refers to tuples that other threads are still building, and resizing such a
    # tuple is a SystemError. So the list is made, filtered and dropped within one call into C, during which
    # no other thread runs. Comparing types, unlike isinstance, also wakes no lazy proxy.
    heap: list[Any] = []
    fill = map(heap.extend, map(gc.get_objects, [None]))
    pick = itertools.compress(heap, map(classes.__contains__, map(type, heap)))
    drop = map(list.clear, [heap])
    found: list[Any] = list(itertools.chain(fill, pick, drop))
    return found[1:-1]  # `fill` and `drop` each yielded a None.


class ModelFinder:
    """Finds the outermost modules that hold some parameters. It keeps no module alive."""

    def __init__(self, given: Iterable[nn.Module] = ()) -> None:
        """If any models are `given`, only they are considered. Otherwise the heap is searched."""
        self._known = [weakref.ref(model) for model in given]
        self._next_search = math.inf if self._known else -math.inf
        self._searches = 0

    def owners(self, parameters: Iterable[Tensor]) -> list[nn.Module]:
        """Return the fewest models that hold `parameters`, the one that holds most first."""
        parameters = list(parameters)
        owners, unowned = self._cover(parameters)
        is_missing = any(isinstance(each, nn.Parameter) and id(each) in unowned for each in parameters)
        if is_missing and (started := time.monotonic()) >= self._next_search:
            modules = [module for module in live_instances(nn.Module) if is_constructed(module)]
            inner = {id(child) for module in modules for child in nn.Module.children(module)}
            self._known = [weakref.ref(module) for module in modules if id(module) not in inner]
            owners, _ = self._cover(parameters)
            self._searches += 1
            if self._searches >= FREE_SEARCHES:
                self._next_search = started + (time.monotonic() - started) / SEARCH_SHARE
        return owners

    def _cover(self, parameters: list[Tensor]) -> tuple[list[nn.Module], set[int]]:
        """Return the fewest known models that hold `parameters`, and the ids of those that none holds."""
        unowned, owners = set(map(id, parameters)), []
        models = [model for reference in self._known if (model := reference()) is not None]
        holdings = [(model, unowned.intersection(map(id, nn.Module.parameters(model)))) for model in models]
        for model, held in sorted(holdings, key=lambda pair: -len(pair[1])):
            if held & unowned:
                owners.append(model)
                unowned -= held
        return owners, unowned
