"""Where an op ran. A site is cheap to note and holds no tensor; `places` turns it into source text."""

from __future__ import annotations

import linecache
import os
import site as site_module
import sys
import sysconfig
import tempfile
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any, NamedTuple
from weakref import ReferenceType

import torch

from whynan.torch_internals.autograd import ENGINE_CODE
from whynan.tracing.ops import Op

OURS, HIDDEN, LIBRARY, USER = range(4)


class Scope(NamedTuple):
    """A running module, and those that called it."""

    module: ReferenceType[torch.nn.Module]
    outer: Scope | None


class Site(NamedTuple):
    op: Op
    code: CodeType | None
    """The innermost user frame. None in the engine's own formulas."""
    offset: int
    library: tuple[CodeType, int] | None
    """The innermost third-party frame inside the user's."""
    direct: bool
    """Whether no Python frame of torch lies between the op and those frames."""
    scope: Scope | None
    clock: int
    step: int
    node: Site | None
    """In a backward pass, the site of the op being differentiated."""

    @property
    def home(self) -> Site:
        """The site whose line stands for this one: for a backward formula, its forward op."""
        site = self
        while site.code is None and site.node is not None:
            site = site.node
        return site

    @property
    def order(self) -> int:
        """0 in the forward pass, 1 in a first derivative, and so on."""
        return 0 if self.node is None else self.node.order + 1

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for each pass through the same expression in the same direction."""
        home = self.home
        library = home.library and (id(home.library[0]), home.library[1])
        return (id(home.code), home.offset, library, home.op.name, self.node is None)


class UserCode:
    """Tells the user's files from libraries, and both from torch, whynan and the standard library."""

    def __init__(self, packages: Iterable[str] = ()) -> None:
        self.packages = tuple(packages)
        self.kinds: dict[str, int] = {}
        paths = sysconfig.get_paths()
        self._installed = _folders(paths["purelib"], paths["platlib"], site_module.getusersitepackages())
        self._standard = _folders(paths["stdlib"], paths["platstdlib"], paths["scripts"])

    def kind(self, frame: FrameType) -> int:
        file = frame.f_code.co_filename
        if file not in self.kinds:
            self.kinds[file] = self._classify(file, frame.f_globals)
            if self.kinds[file] == USER:
                linecache.getlines(file, frame.f_globals)  # the file may be edited before the run fails
        return self.kinds[file]

    def innermost(self, frame: FrameType | None) -> FrameType | None:
        while frame is not None and self.kind(frame) != USER:
            frame = frame.f_back
        return frame

    def locate(
        self, frame: FrameType | None
    ) -> tuple[CodeType | None, int, tuple[CodeType, int] | None, bool]:
        """The `code`, `offset`, `library` and `direct` of a site. The search ends at the autograd engine."""
        kinds, library, direct = self.kinds, None, True
        while frame is not None:
            code = frame.f_code
            kind = kinds.get(code.co_filename)
            if kind is None:
                kind = self.kind(frame)
            if kind == USER:
                return code, frame.f_lasti, library, direct
            if library is None:
                if kind == LIBRARY:
                    library = (code, frame.f_lasti)
                elif kind == HIDDEN:
                    direct = False
            if code is ENGINE_CODE:
                break
            frame = frame.f_back
        return None, 0, library, direct

    def _classify(self, file: str, namespace: dict[str, Any]) -> int:
        module = getattr(namespace.get("__spec__"), "name", None) or str(namespace.get("__name__", ""))
        package = module.partition(".")[0]
        if any(module == name or module.startswith(name + ".") for name in self.packages):
            return USER
        if package == "whynan":
            return OURS
        if package in ("torch", "functorch") or file.startswith(("<frozen", "<eval_with_key")):
            return HIDDEN
        if self._is_installed(file):
            return LIBRARY
        if not file.startswith("<") and os.path.realpath(file).startswith(self._standard):
            return HIDDEN
        # Libraries also run code that they generate or download into other folders.
        parent_file = getattr(sys.modules.get(package), "__file__", None) if "." in module else None
        if package == "transformers_modules" or (parent_file and self._is_installed(parent_file)):
            return LIBRARY
        # PyTorch Geometric names such code after the user's own module, in a temporary file.
        return LIBRARY if file.startswith(os.path.join(tempfile.gettempdir(), f"{module}_")) else USER

    def _is_installed(self, file: str) -> bool:
        if file.startswith("<"):
            return False
        folders = set(file.split(os.sep))
        return bool(folders & {"site-packages", "dist-packages"}) or os.path.realpath(file).startswith(
            self._installed
        )


def _folders(*paths: str) -> tuple[str, ...]:
    return tuple(os.path.realpath(path) + os.sep for path in paths)
