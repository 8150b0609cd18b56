"""Finding a program, and running it as `__main__`."""

from __future__ import annotations

import builtins
import importlib.machinery
import importlib.util
import os
import pkgutil
import sys
import threading
import types
from collections.abc import Sequence
from dataclasses import dataclass


class ProgramError(Exception):
    """The program cannot be found or read."""


@dataclass(frozen=True)
class Program:
    target: str
    """A script, a folder or zip file with a `__main__.py`, or the name of a module."""
    arguments: Sequence[str] = ()
    is_module: bool = False


def prepare(program: Program) -> None:
    """Give `sys.path` and `sys.argv` the values that python would, or raise ProgramError. Runs nothing."""
    if program.is_module:
        home = os.getcwd()
    elif pkgutil.get_importer(program.target) is not None:
        home = os.path.abspath(program.target)
    else:
        try:
            with open(program.target, "rb"):
                home = os.path.dirname(os.path.realpath(program.target))
        except OSError as error:
            raise ProgramError(f"cannot open {program.target}: {(error.strerror or '').lower()}") from None
    if not sys.flags.safe_path:
        sys.path[0] = home
    sys.argv[:] = [program.target, *program.arguments]
    if program.is_module:
        package = program.target.partition(".")[0]
        if not package or importlib.util.find_spec(package) is None:
            raise ProgramError(f"there is no module named {program.target}")


def run_program(program: Program) -> None:
    """Run a program in a fresh `__main__`, which stays in place for pickle, and wait for its threads."""
    prepare(program)
    main = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={}, __cached__=None)
    spec = _spec(program)
    if spec is None:
        path = os.path.abspath(program.target)
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __loader__=loader)
        code = loader.source_to_code(loader.get_data(path), path)
    else:
        vars(main).update(
            __file__=spec.origin,
            __loader__=spec.loader,
            __spec__=spec,
            __package__=spec.parent,
            __cached__=spec.cached,
        )
        code = spec.loader.get_code(spec.name)  # type: ignore[union-attr]
        if program.is_module:
            sys.argv[0] = spec.origin or program.target
    sys.modules["__main__"] = main
    exec(code, vars(main))
    threading._shutdown()  # type: ignore[attr-defined]


def _spec(program: Program) -> importlib.machinery.ModuleSpec | None:
    if program.is_module:
        spec = importlib.util.find_spec(program.target)
        if spec is not None and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{program.target}.__main__")
    elif (importer := pkgutil.get_importer(os.path.abspath(program.target))) is not None:
        spec = importer.find_spec("__main__")
    else:
        return None
    if spec is None:
        raise ProgramError(f"there is no module to run in {program.target}")
    return spec
