"""Name the layer that each of an optimizer's parameters belongs to."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence

from torch import Tensor, nn

from whynan.models import named_weights, unwrapped
from whynan.results.history import MAX_LAYERS


def layer_names(models: list[nn.Module], parameters: Sequence[Tensor]) -> dict[int, str]:
    """Return the layer of each parameter, by its `id`, in the models' order. There are at most MAX_LAYERS."""
    paths = _paths(models, set(map(id, parameters)))
    for index, parameter in enumerate(parameters):
        if id(parameter) not in paths:
            paths[id(parameter)] = (_global_name(parameter) or f"parameter {index}",)
    return _merge_layers(paths)


def _global_name(value: object) -> str | None:
    """Return the script's or the notebook's own name for `value`, if it is a global there."""
    variables = list(getattr(sys.modules.get("__main__"), "__dict__", {}).items())
    return next((name for name, held in variables if held is value and name[:1] != "_"), None)


def _model_name(model: nn.Module) -> str:
    return _global_name(model) or type(model).__name__


def _paths(models: list[nn.Module], wanted: set[int]) -> dict[int, tuple[str, ...]]:
    """Return each wanted parameter's module path. Where there are several models, it starts with a name."""
    owners = [(model, _own_paths(model, wanted)) for model in map(unwrapped, models)]
    if len(owners) == 1:
        return owners[0][1]
    result: dict[int, tuple[str, ...]] = {}
    kinds = [_model_name(model) for model, _ in owners]
    for index, (kind, (_, paths)) in enumerate(zip(kinds, owners, strict=True)):
        prefix = kind if kinds.count(kind) == 1 else f"{kind}#{kinds[: index + 1].count(kind)}"
        for key, path in paths.items():
            result.setdefault(key, (prefix,) if path == (kind,) else (prefix, *path))
    return result


def _own_paths(model: nn.Module, wanted: set[int]) -> dict[int, tuple[str, ...]]:
    paths = {}
    is_leaf = next(nn.Module.children(model), None) is None
    for name, parameter in named_weights(model):
        if id(parameter) in wanted:
            parts = tuple(name.split("."))
            is_layer = is_leaf and parts[-1].startswith(("weight", "bias"))
            paths[id(parameter)] = parts[:-1] or ((_model_name(model),) if is_layer else parts)
    return paths


def _merge_layers(paths: dict[int, tuple[str, ...]]) -> dict[int, str]:
    """Return a layer name for each path, with at most MAX_LAYERS distinct names.

    Paths are cut to a smaller depth first. If too many remain, neighbours share a name: "h.0 to h.3".
    """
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
