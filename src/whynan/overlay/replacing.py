"""Replacing functions and classes that are written in C, for the rest of the process's life."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

from whynan.torch_internals.patch_table import Patch
from whynan.torch_internals.patching import Function

Py_TPFLAGS_BASETYPE = 1 << 10

Around = Callable[..., Any]
"""Is called with the original function, and then the arguments that the program gave."""


class _Builtin:
    """Stands in for a built-in function. Unlike a Python function, it is not bound when put in a class."""

    def __init__(self, original: Function, around: Around) -> None:
        functools.update_wrapper(self, original)
        self._original, self._around = original, around

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._original, *args, **kwargs)

    def __reduce__(self) -> str:
        return self._original.__name__


def _method(original: Function, around: Around) -> Function:
    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    return method


def _class(original: Any, around: Around) -> type:
    """Return a class that makes the original's instances, and can replace it as a base or a type."""

    class Accepting(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original) if cls is stand_in else super().__instancecheck__(instance)

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, original) if cls is stand_in else super().__subclasscheck__(other)

        def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs) if cls is stand_in else super().__call__(*args, **kwargs)

    def initialize(instance: object, /, *args: Any, **kwargs: Any) -> None:
        around(functools.partial(original.__init__, instance), *args, **kwargs)

    bases = (original,) if original.__flags__ & Py_TPFLAGS_BASETYPE else ()
    stand_in = Accepting(
        original.__name__, bases, {"__init__": initialize, "__module__": original.__module__}
    )
    return stand_in


class Replacements:
    """The stand-ins that this process has put in place. None is ever taken out."""

    def __init__(self) -> None:
        self._stand_ins: dict[int, tuple[object, Any]] = {}
        """Each original and its stand-in, by the original's id."""

    def replace(self, patch: Patch, around: Around) -> None:
        """Replace an attribute, unless this platform or this release of its library lacks it."""
        try:
            owner = patch.owner
            original = getattr(owner, patch.attribute)
        except AttributeError:
            return
        is_static = isinstance(inspect.getattr_static(owner, patch.attribute, None), staticmethod)
        stand_in: Any
        if isinstance(original, type):
            stand_in = _class(original, around)
        elif isinstance(owner, type) and not is_static:
            stand_in = _method(original, around)
        else:
            stand_in = _Builtin(original, around)
        setattr(owner, patch.attribute, stand_in)
        self._stand_ins[id(original)] = (original, stand_in)

    def update_aliases(self, package: str | None = None) -> None:
        """Replace the other names that imported modules have for the originals, in one package or in all.

        `os.stat` is also `posix.stat`, which the import system calls. `tarfile` keeps `open` under a name
        of its own, and `os.supports_dir_fd` is a set of the functions themselves.
        """
        for name, module in list(sys.modules.items()):
            top = name.partition(".")[0]
            if package not in (None, top) or not isinstance(module, types.ModuleType):
                continue
            namespace = object.__getattribute__(module, "__dict__")  # A lazy module would load otherwise.
            for key, value in list(namespace.items()):
                if id(value) in self._stand_ins:
                    namespace[key] = self._new(value)
                elif name == "os" and key.startswith("supports_") and isinstance(value, set):
                    value.update([self._new(function) for function in value])
                elif top in sys.stdlib_module_names and type(value) is type and value.__module__ == name:
                    self._update_class(value)

    def _update_class(self, owner: type) -> None:
        """`tempfile` keeps `os.unlink` in a default argument, and `glob` keeps `os.scandir` in a class."""
        for key, value in list(vars(owner).items()):
            function = value.__func__ if isinstance(value, staticmethod) else value
            if id(function) in self._stand_ins:
                setattr(owner, key, self._new(function))
            elif isinstance(function, types.FunctionType) and function.__defaults__:
                function.__defaults__ = tuple(map(self._new, function.__defaults__))

    def _new(self, value: object) -> Any:
        return self._stand_ins[id(value)][1] if id(value) in self._stand_ins else value
