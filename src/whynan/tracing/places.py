"""A site as the user would name it: a span of source and a module path."""

from __future__ import annotations

import itertools
import linecache
from types import CodeType

from torch import nn

from whynan.results.finding import Place
from whynan.torch_internals.entry_points import WRAPPER_ATTRIBUTES
from whynan.tracing.sites import Scope, Site

MOST_LINES = 40


def place_at(code: CodeType, offset: int) -> Place:
    """The span of the instruction at `offset`."""
    positions = itertools.islice(code.co_positions(), max(offset, 0) // 2, None)
    line, end_line, start, end = next(positions, (None, None, None, None))
    line = line or code.co_firstlineno
    end_line = end_line or line
    rows = [row.rstrip("\r\n") for row in linecache.getlines(code.co_filename)[line - 1 : end_line]]
    if not rows or len(rows) > MOST_LINES or start is None or end is None or _is_block(rows):
        source = "".join(rows[:1])
        return Place(file=code.co_filename, line=line, end_line=line, function=code.co_name, source=source)
    return Place(
        file=code.co_filename,
        line=line,
        end_line=end_line,
        column=_characters(rows[0], start),
        end_column=_characters(rows[-1], end),
        function=code.co_name,
        source="\n".join(rows),
    )


def _is_block(rows: list[str]) -> bool:
    """A `for` statement's own instructions span its whole body."""
    return len(rows) > 1 and rows[0].lstrip().startswith(("for ", "with ", "while ")) and ":" in rows[0]


def _characters(row: str, utf8_offset: int) -> int:
    return len(row.encode(errors="replace")[:utf8_offset].decode(errors="ignore"))


def place_of(site: Site) -> Place | None:
    """The user's line for a site, or the library's where no user code was running."""
    home = site.home
    if home.code is not None:
        return place_at(home.code, home.offset)
    return place_at(*home.library) if home.library else None


def library_of(site: Site) -> Place | None:
    library = site.library or site.home.library
    return place_at(*library) if library else None


def running_modules(site: Site) -> list[nn.Module]:
    """The modules around a site that are still alive, outermost first."""
    while site.scope is None and site.node is not None:
        site = site.node
    modules = []
    scope: Scope | None = site.scope
    while scope is not None:
        modules.append(scope.module())
        scope = scope.outer
    return [module for module in reversed(modules) if module is not None]


def module_path(site: Site) -> str | None:
    """The path of the innermost running module that the outermost one owns."""
    modules = running_modules(site)
    if not modules:
        return None
    paths = {id(module): path for path, module in unwrapped(modules[0]).named_modules()}
    return next((plain_path(paths[id(module)]) for module in reversed(modules) if id(module) in paths), "")


def unwrapped(module: nn.Module) -> nn.Module:
    """The user's module inside DDP, DataParallel and compile wrappers."""
    children = dict(module.named_children())
    parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    for name in ("module",) if parallel else WRAPPER_ATTRIBUTES:
        if name in children:
            return unwrapped(children[name])
    return module


def plain_path(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in WRAPPER_ATTRIBUTES)
