"""The models and optimizers under watch, and the tensors in them by name."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from whynan.models import named_buffers, named_weights, parameters_of

Models = nn.Module | Iterable[nn.Module] | None
Optimizers = Optimizer | Iterable[Optimizer]
_T = TypeVar("_T")


class Training:
    def __init__(self, models: Models, optimizers: Iterable[Optimizers]) -> None:
        self.models = [] if models is None else _listed(models, nn.Module, "model")
        given = [optimizer for entry in optimizers for optimizer in _listed(entry, Optimizer, "optimizer")]
        self.optimizers = list(dict.fromkeys(map(_innermost, given)))
        if not self.optimizers:
            raise ValueError("whynan needs the optimizer: its update is what gets checked and vetoed")
        self.survey()

    def survey(self) -> None:
        """List the modules and the devices again, which costs too much to do in every step."""
        self.modules = list(dict.fromkeys(module for model in self.models for module in model.modules()))
        devices = {parameter.device for parameter in self.parameters()}
        self.accelerators = [device for device in devices if _has_generator(device)]

    def parameters(self, only: Optimizer | None = None) -> list[Tensor]:
        optimizers = self.optimizers if only is None else [only]
        return [parameter for optimizer in optimizers for parameter in parameters_of(optimizer)]

    def weights(self) -> dict[str, Tensor]:
        """Return every parameter by name: those of the models, then those that only an optimizer knows."""
        named = self._named(named_weights)
        owned = set(map(id, named.values()))
        loose = [p for p in self.parameters() if id(p) not in owned and not nn.parameter.is_lazy(p)]
        return named | {
            f"#{index} (shape {list(weight.shape)})": weight for index, weight in enumerate(loose)
        }

    def buffers(self) -> dict[str, Tensor]:
        return self._named(named_buffers)

    def name_of(self, tensor: Tensor) -> str:
        return next((name for name, each in (self.weights() | self.buffers()).items() if each is tensor), "")

    def optimizer_of(self, weight: Tensor) -> Optimizer | None:
        return next((o for o in self.optimizers if any(each is weight for each in parameters_of(o))), None)

    def clear_gradients(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None

    def _named(self, tensors_of: Callable[[nn.Module], Iterator[tuple[str, Tensor]]]) -> dict[str, Tensor]:
        prefixes = [f"models[{index}]." if len(self.models) > 1 else "" for index in range(len(self.models))]
        pairs = zip(prefixes, self.models, strict=True)
        return {prefix + name: tensor for prefix, model in pairs for name, tensor in tensors_of(model)}


def _listed(value: Any, kind: type[_T], noun: str) -> list[_T]:
    items = [value] if isinstance(value, kind) or not isinstance(value, Iterable) else list(value)
    for item in items:
        if not isinstance(item, kind):
            raise TypeError(
                f"the {noun} must be a torch {kind.__name__}, or several; got {type(item).__name__}"
            )
    return items


def _innermost(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer inside proxies such as Accelerate's and Lightning's.

    A wrapper with a state of its own, such as Lookahead, is no proxy: a veto has to stop it too.
    """
    inner = getattr(optimizer, "optimizer", None)
    if not isinstance(inner, Optimizer) or inner is optimizer:
        return optimizer
    is_proxy = getattr(optimizer, "state", inner.state) is inner.state or not hasattr(
        optimizer, "param_groups"
    )
    return _innermost(inner) if is_proxy else optimizer


def _has_generator(device: torch.device) -> bool:
    return device.type != "cpu" and hasattr(getattr(torch, device.type, None), "get_rng_state")
