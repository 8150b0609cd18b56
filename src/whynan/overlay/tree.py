"""Finding a path in the merged view of the user's files and the scratch folder's.

As in a union file system, each name may have two entries:

- The *upper* entry lies in the scratch folder, at the same absolute path below `UPPER`. It is the only
  one that is ever written.
- The *lower* entry is the user's own. By default it has the same name inside the parent's lower folder.

An upper file hides the lower entry, and an upper folder is merged with a lower folder. To remove or rename
a lower entry, a *redirect* overrides that default. It is a symbolic link in the `REDIRECTS` subfolder of the
upper parent, and points to the lower entry or says `NOTHING`. So renaming a folder copies no data.

All of this state is on disk, which is how several processes share it. Symbolic links are followed here
and never by the kernel, because their targets have to be looked up in the merged view too.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import mmap
import os
import stat
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from whynan.overlay import layout
from whynan.overlay.real import real_os

REDIRECTS = ".whynan-redirects"
NOTHING = "-"
MAX_LINKS = 40
MAX_CACHED_FOLDERS = 10_000
KERNEL_FOLDERS = ("/proc", "/sys", "/dev/fd")


def os_error(code: int) -> OSError:
    """Return the subclass of OSError that the kernel's error `code` would raise."""
    return OSError(code, os.strerror(code))


def lstat_or_none(path: str) -> os.stat_result | None:
    try:
        return real_os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _join(folder: str, name: str) -> str:
    return f"/{name}" if folder == "/" else f"{folder}/{name}"


@dataclass(slots=True)
class Entry:
    """One name in the merged view, as it was when it was looked up. It need not exist."""

    path: str
    """Absolute, and with no symbolic link among its folders."""
    parent: Entry | None
    upper: str
    """Where it may be written. For a direct entry, that is `path`."""
    in_upper: bool
    lower: str | None
    """The user's file that shows through, or would if the upper file did not hide it."""
    mode: int
    """Its `st_mode`, or 0 if it does not exist."""
    is_direct: bool = False
    """True where nothing is redirected: in the scratch folder itself, and in the kernel's folders."""

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def source(self) -> str:
        """The real path to read it from."""
        return self.upper if self.in_upper or self.lower is None else self.lower

    @property
    def redirect(self) -> str:
        return f"{self.upper.rpartition('/')[0]}/{REDIRECTS}/{self.name}"


class MergedTree:
    """Looks up paths in one scratch folder's view, and holds its lock."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._upper = f"{folder}/{layout.UPPER}"
        self._root = Entry("/", None, self._upper, True, "/", stat.S_IFDIR)
        self._version_file = f"{folder}/{layout.VERSION}"
        descriptor = real_os.open(self._version_file, os.O_RDWR)
        try:
            self._version = mmap.mmap(descriptor, layout.VERSION_BYTES)
        finally:
            os.close(descriptor)
        self._cache: tuple[bytes, dict[str, Entry]] = (b"", {})
        self._thread = threading.local()

    def find(self, path: str, dir_fd: int | None = None, *, follow: bool = True) -> Entry:
        """Return the entry for a path. Raise as the kernel would if one of its folders is missing."""
        if not path:
            raise os_error(errno.ENOENT)
        if not path.startswith("/"):
            base = self.cwd() if dir_fd is None else self.path_of(dir_fd)
            if base is None:
                raise os_error(errno.ENOTDIR)
            path = _join(base, path)
        folder, _, name = (path.rstrip("/") or "/").rpartition("/")
        wants_folder = path.endswith("/")
        entry = self._walk(self._find_folder(folder), name, follow or wants_folder)
        if wants_folder and entry.mode and not entry.is_folder:
            raise os_error(errno.ENOTDIR)
        return entry

    def child(self, parent: Entry, name: str) -> Entry:
        """Return the entry for one name in a folder, without following it if it is a link."""
        path = _join(parent.path, name)
        if parent.is_direct or path == self.folder or path in KERNEL_FOLDERS:
            status = lstat_or_none(path)
            return Entry(path, parent, path, bool(status), None, status.st_mode if status else 0, True)
        entry = Entry(path, parent, self._upper + path, False, parent.lower and _join(parent.lower, name), 0)
        if parent.in_upper:
            with contextlib.suppress(FileNotFoundError):
                target = real_os.readlink(entry.redirect)
                entry.lower = None if target == NOTHING else target
            if status := lstat_or_none(entry.upper):
                entry.in_upper, entry.mode = True, status.st_mode
        status = lstat_or_none(entry.lower) if entry.lower else None
        if status is None or (entry.is_folder and not stat.S_ISDIR(status.st_mode)):
            entry.lower = None
        else:
            entry.mode = entry.mode or status.st_mode
        return entry

    def listing(self, folder: Entry) -> dict[str, os.DirEntry[str] | None]:
        """Return a folder's names, each with its real directory entry unless it is redirected."""
        if not folder.is_folder:
            raise os_error(errno.ENOTDIR if folder.mode else errno.ENOENT)
        names: dict[str, os.DirEntry[str] | None] = {}
        if folder.lower:
            names.update(_scan(folder.lower))
        upper = _scan(folder.upper) if folder.in_upper else {}
        if upper.pop(REDIRECTS, None):
            for name, redirect in _scan(f"{folder.upper}/{REDIRECTS}").items():
                if real_os.readlink(redirect.path) == NOTHING:
                    names.pop(name, None)
                else:
                    names[name] = None
        return names | upper

    def cwd(self) -> str:
        return self._as_seen(real_os.getcwd())

    def path_of(self, descriptor: int) -> str | None:
        """Return the path of an open file or folder, or None if it has none, as a pipe does."""
        status = os.fstat(descriptor)
        if not status.st_nlink or not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
            return None
        if sys.platform == "darwin":
            path = os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
        else:
            path = real_os.readlink(f"/proc/self/fd/{descriptor}")
        return self._as_seen(path)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other threads and processes from changing the tree.

        It is reentrant, because a signal handler or a finalizer may write a file at any moment.
        """
        if getattr(self._thread, "holds_lock", False):
            yield
            return
        descriptor = real_os.open(self._version_file, os.O_RDWR)
        try:
            self._thread.holds_lock = True
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            # Closing alone would not release it if another thread has forked in the meantime.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            self._thread.holds_lock = False
            os.close(descriptor)

    def note_change(self) -> None:
        """Make every process forget the folders that it has looked up. The lock must be held."""
        self._version[:] = (int.from_bytes(self._version[:]) + 1).to_bytes(layout.VERSION_BYTES)

    def _as_seen(self, real_path: str) -> str:
        """Return the path that the program knows an upper entry by. Any other path stays as it is."""
        return real_path.removeprefix(self._upper) if real_path.startswith(f"{self._upper}/") else real_path

    def _find_folder(self, path: str) -> Entry:
        if (version := self._version[:]) != self._cache[0] or len(self._cache[1]) > MAX_CACHED_FOLDERS:
            self._cache = (version, {})
        folders = self._cache[1]
        if (entry := folders.get(path)) is None:
            entry = self._walk(self._root, path, True)
            # The kernel's links, and ours in the scratch folder, change without `note_change`.
            if (
                entry.is_folder
                and not entry.is_direct
                and not path.startswith((*KERNEL_FOLDERS, self.folder))
            ):
                folders[path] = entry
        return entry

    def _walk(self, entry: Entry, path: str, follow_last: bool) -> Entry:
        names, links = path.split("/")[::-1], 0
        while names:
            name = names.pop()
            if not entry.is_folder:
                raise os_error(errno.ENOTDIR if entry.mode else errno.ENOENT)
            if name == "..":
                entry = entry.parent or entry
            elif name not in ("", "."):
                child = self.child(entry, name)
                target = self._link_target(child) if names or follow_last else None
                if target is None:
                    entry = child
                    continue
                if (links := links + 1) > MAX_LINKS:
                    raise os_error(errno.ELOOP)
                names += target.split("/")[::-1]
                entry = self._root if target.startswith("/") else entry
        return entry

    def _link_target(self, entry: Entry) -> str | None:
        if not stat.S_ISLNK(entry.mode):
            return None
        target = real_os.readlink(entry.source)
        if not entry.path.startswith("/proc/"):
            return target
        # /dev/stdout leads to /proc/PID/fd/1. Only the kernel can follow that to a pipe or a deleted file.
        return (
            self._as_seen(target)
            if lstat_or_none(os.path.join(entry.path.rpartition("/")[0], target))
            else None
        )


def _scan(folder: str) -> dict[str, os.DirEntry[str]]:
    with real_os.scandir(folder) as entries:
        return {entry.name: entry for entry in entries}
