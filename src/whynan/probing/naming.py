"""What the user calls the probed function and its arguments, and which package it is from."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from torch import nn

from whynan.frames import is_installed


def expression_for(function: Any, variables: Mapping[str, Any]) -> str | None:
    """Return how the caller can name the function: `loss`, `F.log_softmax`, `self.model` or `model.loss`."""
    owner = function.__self__ if inspect.ismethod(function) else function
    method = "" if owner is function else f".{function.__name__}"
    public = {name: value for name, value in variables.items() if name.isidentifier() and name[0] != "_"}
    if variables.get(own := getattr(function, "__name__", "")) is function:
        return str(own)
    attributes = (
        (f"{name}.{attribute}", value)
        for name, holder in public.items()
        if type(holder) is ModuleType or name == "self"
        for attribute, value in getattr(holder, "__dict__", {}).items()
    )
    return next((name + method for name, value in (*public.items(), *attributes) if value is owner), None)


def own_name(function: Any) -> str:
    name = type(function).__name__ if isinstance(function, nn.Module) else getattr(function, "__name__", "")
    return name if name.isidentifier() else "the function"


def argument_names(function: Any, count: int) -> list[str]:
    names: list[str] = []
    with contextlib.suppress(TypeError, ValueError):  # A built-in function may have no signature.
        parameters = inspect.signature(
            function.forward if isinstance(function, nn.Module) else function
        ).parameters
        names = [name for name, each in parameters.items() if each.kind < each.VAR_POSITIONAL]
    return [names[at] if at < len(names) else f"inputs[{at}]" for at in range(count)]


def own_package(function: Any) -> tuple[str, ...]:
    """Return the installed package that the function is from. Whoever probes it wants to see its lines."""
    while isinstance(function, functools.partial):
        function = function.func
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None)
    return (
        (package,) if package not in ("torch", "whynan", "__main__") and file and is_installed(file) else ()
    )
