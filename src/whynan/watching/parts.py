"""The models and optimizers under watch, and the tensors in them by name."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from whynan.models import plain_path
from whynan.recording.layers import parameters_of
from whynan.torch_internals.training import own_buffers

Models = nn.Module | Iterable[nn.Module] | None
Optimizers = Optimizer | Iterable[Optimizer]
_T = TypeVar("_T")
_PARALLEL_WRAPPERS = re.compile(r"^(module\.)+")


class Parts:
    def __init__(self, models: Models, optimizers: Iterable[Optimizers]) -> None:
        self.models = [] if models is None else _listed(models, nn.Module, "model")
        given = [optimizer for entry in optimizers for optimizer in _listed(entry, Optimizer, "optimizer")]
        self.optimizers = list(dict.fromkeys(map(_unwrapped, given)))
        if not self.optimizers:
            raise ValueError("whynan needs the optimizer: its update is what gets checked and vetoed")
        self.survey()

    def survey(self) -> None:
        """Walk the module trees, which costs too much to do in every step."""
        self.modules = list(dict.fromkeys(module for model in self.models for module in model.modules()))
        self._norms = [module for module in self.modules if getattr(module, "track_running_stats", False)]
        devices = {parameter.device for parameter in self.parameters()}
        self.accelerators = [device for device in devices if _has_generator(device)]

    def parameters(self, only: Optimizer | None = None) -> list[Tensor]:
        optimizers = self.optimizers if only is None else [only]
        return [parameter for optimizer in optimizers for parameter in parameters_of(optimizer)]

    def statistics(self) -> list[Tensor]:
        """The norm layers' running statistics: the buffers in which an infinity is never meant."""
        tables = map(own_buffers, self._norms)
        return [t for table in tables for t in table.values() if t is not None and t.is_floating_point()]

    def weights(self) -> dict[str, Tensor]:
        """Every parameter by name: those of the models, then those that only an optimizer knows."""
        named = dict(self._named("named_parameters"))
        owned = set(map(id, named.values()))
        loose = [parameter for parameter in self.parameters() if id(parameter) not in owned]
        return named | {
            f"#{index} (shape {list(weight.shape)})": weight for index, weight in enumerate(loose)
        }

    def state_of(self, weight: Tensor) -> dict[str, Tensor]:
        """The tensors that the optimizers keep for a weight, element by element."""
        states = [optimizer.state[weight] for optimizer in self.optimizers if weight in optimizer.state]
        entries = [(key, value) for state in states for key, value in state.items()]
        return {
            key: value
            for key, value in entries
            if isinstance(value, Tensor) and value.shape == weight.shape and key != "step"
        }

    def trained_state(self) -> dict[str, Tensor]:
        """The weights by name, and their optimizer states as "exp_avg of 0.weight"."""
        weights = self.weights()
        return weights | {
            f"{key} of {name}": value
            for name, weight in weights.items()
            for key, value in self.state_of(weight).items()
        }

    def buffers(self) -> dict[str, Tensor]:
        return dict(self._named("named_buffers"))

    def clear_gradients(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None

    def _named(self, method: str) -> Iterator[tuple[str, Tensor]]:
        for index, model in enumerate(self.models):
            prefix = f"models[{index}]." if len(self.models) > 1 else ""
            for name, tensor in getattr(model, method)():
                if not nn.parameter.is_lazy(tensor):
                    yield prefix + plain_path(_PARALLEL_WRAPPERS.sub("", name)), tensor


def _listed(value: Any, kind: type[_T], noun: str) -> list[_T]:
    items = [value] if isinstance(value, kind) or not isinstance(value, Iterable) else list(value)
    for item in items:
        if not isinstance(item, kind):
            raise TypeError(
                f"the {noun} must be a torch {kind.__name__}, or several; got {type(item).__name__}"
            )
    return items


def _unwrapped(optimizer: Optimizer) -> Optimizer:
    """The optimizer that does the work, inside wrappers such as Accelerate's and Lightning's."""
    inner = getattr(optimizer, "optimizer", None)
    return _unwrapped(inner) if isinstance(inner, Optimizer) and inner is not optimizer else optimizer


def _has_generator(device: torch.device) -> bool:
    return device.type != "cpu" and hasattr(getattr(torch, device.type, None), "get_rng_state")
