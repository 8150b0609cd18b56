"""What `os.scandir` returns under the overlay. The real types cannot be built from Python."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterable
from typing import Any, Self


class MergedDirEntry:
    """Stands in for `os.DirEntry`. Its path is spelled as the program spelled the folder's."""

    def __init__(self, name: Any, path: Any, dir_fd: int | None, real: os.DirEntry[str] | None) -> None:
        self.name, self.path = name, path
        self._dir_fd, self._real = dir_fd, real
        self._statuses: dict[bool, os.stat_result] = {}

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Make `isinstance(entry, os.DirEntry)` true."""
        return os.DirEntry

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        if follow_symlinks not in self._statuses:
            status = os.stat(self.path, dir_fd=self._dir_fd, follow_symlinks=follow_symlinks)
            self._statuses[follow_symlinks] = status
        return self._statuses[follow_symlinks]

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        if self._real and not self._real.is_symlink():
            return self._real.is_dir()
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        if self._real and not self._real.is_symlink():
            return self._real.is_file()
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._real.is_symlink() if self._real else self._is(stat.S_ISLNK, False)

    def is_junction(self) -> bool:
        return False

    def _is(self, test: Callable[[int], bool], follow_symlinks: bool) -> bool:
        try:
            return test(self.stat(follow_symlinks=follow_symlinks).st_mode)
        except FileNotFoundError:
            return False


class MergedScandir:
    """An iterator of entries that is also a context manager."""

    def __init__(self, entries: Iterable[MergedDirEntry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> MergedDirEntry:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
