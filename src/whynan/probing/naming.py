"""What the user calls the probed function and its arguments, and which package it is from."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Mapping
from typing import Any

from torch import nn

from whynan.frames import is_installed


def function_name(function: Any, variables: Mapping[str, Any]) -> str:
    """Return an expression for the function among the caller's variables, or else its own name."""
    owner = function.__self__ if inspect.ismethod(function) else function
    attribute = "" if owner is function else f".{function.__name__}"
    own = getattr(function, "__name__", "")
    if variables.get(own) is function:
        return own
    if name := next((name for name, value in variables.items() if value is owner and name[:1] != "_"), None):
        return name + attribute
    return own if own.isidentifier() else "module" if isinstance(function, nn.Module) else "function"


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
