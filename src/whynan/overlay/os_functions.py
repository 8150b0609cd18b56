"""The functions of `os` that take a path, on the merged view. Each has the signature of the real one."""

from __future__ import annotations

import errno
import os
from typing import Any

from whynan.overlay.changes import TreeWriter
from whynan.overlay.listing import MergedDirEntry, MergedScandir
from whynan.overlay.real import real_os
from whynan.overlay.tree import Entry, MergedTree, os_error
from whynan.torch_internals.patching import Function

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
O_TMPFILE = getattr(os, "O_TMPFILE", None)


class OsFunctions:
    """A `path` here is whatever `os` accepts: str, bytes, a path object, and often a file descriptor."""

    def __init__(self, tree: MergedTree) -> None:
        self.tree, self.writer = tree, TreeWriter(tree)

    def find(self, path: Any, dir_fd: int | None = None, *, follow: bool = True) -> Entry:
        if isinstance(path, int) and (path := self.tree.path_of(path)) is None:
            raise os_error(errno.ENOTDIR)
        return self.tree.find(os.fsdecode(path), dir_fd, follow=follow)

    def for_reading(self, entry: Entry) -> str:
        """Return the real path at which to open an entry, or to enter it.

        A folder is opened at its own path where the user has it, so that subprocesses find the files in
        it. Otherwise it is opened at its upper path. From either, `tree.path_of` can tell which it was.
        """
        if not entry.mode:
            raise os_error(errno.ENOENT)
        if entry.is_folder and entry.lower == entry.path:
            return entry.path
        return self.upper_copy(entry) if entry.is_folder else entry.source

    def upper_copy(self, entry: Entry) -> str:
        if entry.in_upper:
            return entry.upper
        with self.tree.locked():
            return self.writer.copy_up(self.tree.find(entry.path, follow=False))

    # Reading

    def stat(self, path: Any, *, dir_fd: int | None = None, follow_symlinks: bool = True) -> os.stat_result:
        if isinstance(path, int):
            return real_os.stat(path)
        entry = self.find(path, dir_fd, follow=follow_symlinks)
        status = real_os.stat(self.for_reading(entry), follow_symlinks=follow_symlinks)
        if entry.is_folder and entry.in_upper and entry.lower == entry.path:
            return _with_times_and_mode(status, real_os.stat(entry.upper))
        return status

    def lstat(self, path: Any, *, dir_fd: int | None = None) -> os.stat_result:
        return self.stat(os.fspath(path), dir_fd=dir_fd, follow_symlinks=False)

    def access(self, path: Any, mode: int, *, dir_fd: int | None = None, **options: bool) -> bool:
        try:
            entry = self.find(path, dir_fd, follow=options.get("follow_symlinks", True))
            return real_os.access(self.for_reading(entry), mode, **options)
        except OSError:
            return False

    def readlink(self, path: Any, *, dir_fd: int | None = None) -> Any:
        return _spelled_like(path, real_os.readlink(self.for_reading(self.find(path, dir_fd, follow=False))))

    def read_metadata(self, function: Function, /, path: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Call a function such as `os.statvfs`, whose first argument is a path that it only reads."""
        if not isinstance(path, int):
            path = self.for_reading(self.find(_or_cwd(path), follow=kwargs.get("follow_symlinks", True)))
        return function(path, *args, **kwargs)

    def listdir(self, path: Any = None) -> list[Any]:
        path = _or_cwd(path)
        return [_spelled_like(path, name) for name in self.tree.listing(self.find(path))]

    def scandir(self, path: Any = None) -> MergedScandir:
        path = _or_cwd(path)
        listing = self.tree.listing(self.find(path))
        if isinstance(path, int):
            return MergedScandir(MergedDirEntry(name, name, path, real) for name, real in listing.items())
        names = ((_spelled_like(path, name), real) for name, real in listing.items())
        return MergedScandir(
            MergedDirEntry(name, os.path.join(path, name), None, real) for name, real in names
        )

    def chdir(self, path: Any) -> None:
        real_os.chdir(self.for_reading(self.find(path)))

    def getcwd(self) -> str:
        return self.tree.cwd()

    def getcwdb(self) -> bytes:
        return os.fsencode(self.tree.cwd())

    # Writing

    def open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        path = os.fspath(path)
        is_exclusive = bool(flags & os.O_CREAT and flags & os.O_EXCL)
        follow = not (is_exclusive or flags & os.O_NOFOLLOW)
        if not flags & (WRITE_FLAGS | os.O_CREAT):
            return real_os.open(self.for_reading(self.find(path, dir_fd, follow=follow)), flags, mode)
        with self.tree.locked():
            entry = self.find(path, dir_fd, follow=follow)
            if O_TMPFILE and flags & O_TMPFILE == O_TMPFILE:
                target = self.writer.copy_up(entry)
            elif not entry.mode and not flags & os.O_CREAT:
                raise os_error(errno.ENOENT)
            elif not entry.mode and os.fsdecode(path).endswith("/"):
                raise os_error(errno.EISDIR)
            elif is_exclusive or not entry.mode:
                return real_os.open(self.writer.for_creating(entry), flags, mode)
            else:
                target = self.writer.for_writing(entry, keep_content=not flags & os.O_TRUNC)
        return real_os.open(target, flags, mode)  # Opening a pipe waits for its reader, so the lock is free.

    def truncate(self, path: Any, length: int) -> None:
        if isinstance(path, int):
            real_os.truncate(path, length)
            return
        with self.tree.locked():
            real_os.truncate(self.writer.for_writing(self.find(path), keep_content=length != 0), length)

    def create(self, function: Function, /, path: Any, *args: Any, dir_fd: Any = None, **kwargs: Any) -> None:
        """Call a function such as `os.mkdir`, whose first argument is the path of a new entry."""
        with self.tree.locked():
            function(self.writer.for_creating(self.find(path, dir_fd, follow=False)), *args, **kwargs)

    def write_metadata(self, function: Function, /, path: Any, *args: Any, **kwargs: Any) -> None:
        """Call a function such as `os.chmod`. Even a read-only descriptor would let it change the file."""
        if isinstance(path, int) and self.tree.path_of(path) is None:
            function(path, *args, **kwargs)
            return
        entry = self.find(path, kwargs.pop("dir_fd", None), follow=kwargs.get("follow_symlinks", True))
        function(self.upper_copy(entry), *args, **kwargs)

    def symlink(self, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: Any = None) -> None:
        self.create(lambda path: real_os.symlink(src, path), dst, dir_fd=dir_fd)

    def link(
        self,
        src: Any,
        dst: Any,
        *,
        src_dir_fd: Any = None,
        dst_dir_fd: Any = None,
        follow_symlinks: bool = True,
    ) -> None:
        """Link to the upper copy, since a link to the user's file would let it be written."""
        source = self.upper_copy(self.find(src, src_dir_fd, follow=follow_symlinks))
        self.create(lambda path: real_os.link(source, path, follow_symlinks=False), dst, dir_fd=dst_dir_fd)

    def unlink(self, path: Any, *, dir_fd: int | None = None) -> None:
        with self.tree.locked():
            self.writer.remove(self.find(path, dir_fd, follow=False), folder=False)

    def rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        if os.path.basename(os.fsdecode(path)) == ".":
            raise os_error(errno.EINVAL)
        with self.tree.locked():
            self.writer.remove(self.find(path, dir_fd, follow=False), folder=True)

    def rename(self, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None) -> None:
        with self.tree.locked():
            old, new = self.find(src, src_dir_fd, follow=False), self.find(dst, dst_dir_fd, follow=False)
            self.writer.rename(old, new)


def _or_cwd(path: Any) -> Any:
    return "." if path is None else path


def _spelled_like(path: Any, name: str) -> Any:
    """Return a name as bytes if the program gave the path as bytes."""
    return os.fsencode(name) if not isinstance(path, int) and isinstance(os.fspath(path), bytes) else name


def _with_times_and_mode(lower: os.stat_result, upper: os.stat_result) -> os.stat_result:
    """Return a merged folder's status.

    It has the upper folder's times, by which the import system notices a new module. It keeps the lower
    one's identity, which `shutil.rmtree` compares with that of the opened folder.
    """
    reduced: Any = upper.__reduce__()
    fields, named_fields = reduced[1]
    return os.stat_result((fields[0], *lower[1:6], *fields[6:]), named_fields)
