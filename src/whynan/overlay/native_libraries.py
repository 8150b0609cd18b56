"""Libraries that open a path in C, C++ or Rust. Each is handed the real path in place of the program's."""

from __future__ import annotations

import contextlib
import functools
import os
import urllib.parse
from collections.abc import Callable
from typing import Any

from whynan.overlay.os_functions import OsFunctions
from whynan.overlay.replacing import Around, Replacements
from whynan.overlay.tree import Entry
from whynan.torch_internals.patch_table import Patch
from whynan.torch_internals.patching import Function

SQLITE_JOURNALS = ("-journal", "-wal")
SQLITE_WAL_OFFSET, SQLITE_WAL_VERSION = 18, b"\x02"


class NativePaths:
    """Turns a path of the program's into one that native code can use, for one kind of access.

    Each result leads to the same file if it is turned again. That matters because safetensors passes the
    path that it was given on to `torch.UntypedStorage.from_file`.
    """

    def __init__(self, functions: OsFunctions) -> None:
        self._functions = functions

    def read(self, path: str) -> str:
        try:
            entry = self._functions.find(path)
            return path if entry.lower == path and not entry.in_upper else self._readable(entry)
        except FileNotFoundError:
            return self._missing(path)

    def overwrite(self, path: str) -> str:
        return self._writable(path, keep_content=False)

    def update(self, path: str) -> str:
        return self._writable(path, keep_content=True)

    def database(self, name: str) -> str:
        """Turn what `sqlite3.connect` takes: a path, a `file:` URI, or the name of a database in memory."""
        if not name.startswith("file:"):
            return name if name in ("", ":memory:") else self._database_file(name)
        uri = urllib.parse.urlsplit(name)
        path, options = urllib.parse.unquote(uri.path), dict(urllib.parse.parse_qsl(uri.query))
        if path in ("", ":memory:") or options.get("mode") == "memory" or options.get("vfs") == "memdb":
            return name
        is_read_only = options.get("immutable") == "1" or (
            options.get("mode") == "ro" and not _uses_wal(path)
        )
        real = self.read(path) if is_read_only else self._database_file(path)
        return f"file:{urllib.parse.quote(real)}?{uri.query}"

    def _database_file(self, path: str) -> str:
        """Copy a database up with its journals, which may hold its latest transactions."""
        with self._functions.tree.locked():
            for journal in (os.path.realpath(path) + suffix for suffix in SQLITE_JOURNALS):
                if os.path.exists(journal):
                    self._functions.upper_copy(self._functions.find(journal))
            # SQLite falls back on reading a file that it may not write.
            return (
                self._functions.upper_copy(self._functions.find(path))
                if os.path.isfile(path)
                else self.update(path)
            )

    def _readable(self, entry: Entry) -> str:
        if entry.is_direct or (entry.lower == entry.path and not entry.in_upper):
            return entry.path
        return self._functions.upper_copy(entry)

    def _writable(self, path: str, *, keep_content: bool) -> str:
        try:
            with self._functions.tree.locked():
                return self._functions.writer.for_writing(
                    self._functions.find(path), keep_content=keep_content
                )
        except FileNotFoundError:
            return self._missing(path)
        except OSError as error:
            error.filename = path
            raise

    def _missing(self, path: str) -> str:
        """Return a path in no folder, so that the library raises the error that the program expects."""
        return f"{self._functions.tree.folder}/missing/{path.lstrip('/').replace('../', '')}"


def _uses_wal(path: str) -> bool:
    """Return whether a database has a write-ahead log. Even a reader of one makes files beside it."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(SQLITE_WAL_OFFSET)
        return file.read(1) == SQLITE_WAL_VERSION
    return False


def _path_at(position: int, keyword: str, turn: Callable[[str], str]) -> Around:
    """Return a wrapper that turns one argument, given by position or keyword, unless it is a file object."""

    def turned(value: Any) -> Any:
        return turn(os.fsdecode(value)) if isinstance(value, str | bytes | os.PathLike) else value

    def around(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) > position:
            args = (*args[:position], turned(args[position]), *args[position + 1 :])
        elif keyword in kwargs:
            kwargs[keyword] = turned(kwargs[keyword])
        return original(*args, **kwargs)

    return around


def _mapping(paths: NativePaths, keyword: str, flag: str, read_only: tuple[object, ...]) -> Around:
    """Return a wrapper for `map(path, flag)`, which writes the file unless the flag is among `read_only`."""

    def around(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        value = args[1] if len(args) > 1 else kwargs.get(flag)
        turn = paths.read if value in read_only else paths.update
        return _path_at(0, keyword, turn)(original, *args, **kwargs)

    return around


def library_redirections(
    functions: OsFunctions, replacements: Replacements
) -> dict[str, Callable[[Any], None]]:
    """Return what to do once each library has been imported, by the library's name."""
    paths = NativePaths(functions)
    torch_mapping = _mapping(paths, "filename", "shared", (None, False))
    libraries = {
        "torch": {
            Patch.ZIP_WRITER: _path_at(1, "", paths.overwrite),
            Patch.ZIP_READER: _path_at(1, "", paths.read),
            Patch.STORAGE_FROM_FILE: torch_mapping,
            Patch.TENSOR_FROM_FILE: torch_mapping,
            Patch.JIT_SAVE: _path_at(1, "filename", paths.overwrite),
            Patch.JIT_SAVE_FUNCTION: _path_at(1, "filename", paths.overwrite),
            Patch.JIT_SAVE_MOBILE: _path_at(1, "filename", paths.overwrite),
            Patch.JIT_LOAD: _path_at(1, "", paths.read),
            Patch.JIT_LOAD_MOBILE: _path_at(0, "", paths.read),
            Patch.PROFILE_SAVE: _path_at(1, "", paths.overwrite),
        },
        "safetensors": {
            Patch.SAFETENSORS_SAVE: _path_at(1, "filename", paths.overwrite),
            Patch.SAFETENSORS_OPEN: _path_at(0, "filename", paths.read),
        },
        "tokenizers": {
            Patch.TOKENIZER_SAVE: _path_at(1, "path", paths.overwrite),
            Patch.TOKENIZER_LOAD: _path_at(0, "path", paths.read),
        },
        "pyarrow": {Patch.ARROW_MAP: _mapping(paths, "path", "mode", (None, "r", "rb"))},
        "sqlite3": {
            Patch.SQLITE_CONNECT: _path_at(0, "database", paths.database),
            Patch.SQLITE_CONNECTION: _path_at(0, "database", paths.database),
        },
    }

    def redirect(library: str, _module: object) -> None:
        for patch, around in libraries[library].items():
            replacements.replace(patch, around)
        replacements.update_aliases(library)

    return {library: functools.partial(redirect, library) for library in libraries}
