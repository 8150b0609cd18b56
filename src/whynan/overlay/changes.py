"""Changing the merged view. Only upper entries and redirects are written; tree.py explains those."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterator

from whynan.overlay import layout
from whynan.overlay.real import real_os
from whynan.overlay.tree import NOTHING, REDIRECTS, Entry, MergedTree, lstat_or_none, os_error

CHUNK_BYTES = 1 << 20


def is_device(entry: Entry) -> bool:
    """Return whether it is a device, a pipe or a socket, whose data is no file's content."""
    return stat.S_IFMT(entry.mode) in (stat.S_IFCHR, stat.S_IFBLK, stat.S_IFIFO, stat.S_IFSOCK)


class TreeWriter:
    """Makes changes to entries. Each must have been looked up while the tree's lock is held."""

    def __init__(self, tree: MergedTree) -> None:
        self._tree = tree

    def for_writing(self, entry: Entry, *, keep_content: bool) -> str:
        """Return the real path at which to write a file, whether it exists or not."""
        if entry.is_direct or is_device(entry):
            return entry.source
        if not entry.mode:
            return self.for_creating(entry)
        if entry.is_folder:
            raise os_error(errno.EISDIR)
        if not entry.in_upper:
            _require_permission(entry.source)
        return self.copy_up(entry, keep_content=keep_content)

    def for_creating(self, entry: Entry) -> str:
        """Return the real path at which to make a new entry."""
        if entry.mode:
            raise os_error(errno.EEXIST)
        self._open_parent(entry)
        return entry.upper

    def copy_up(self, entry: Entry, *, keep_content: bool = True) -> str:
        """Give an entry an upper copy if it has none, and return its path. A folder's copy starts empty."""
        # A rename has two entries, and copying one's parents up leaves the other's out of date.
        if entry.in_upper or lstat_or_none(entry.upper):
            entry.in_upper = True
            return entry.upper
        if entry.lower is None or entry.parent is None:
            raise os_error(errno.ENOENT)
        self.copy_up(entry.parent)
        status = real_os.lstat(entry.lower)
        with self._draft() as draft:
            if entry.is_folder:
                real_os.mkdir(draft)
                real_os.chmod(draft, stat.S_IMODE(status.st_mode) | stat.S_IRWXU)
            elif stat.S_ISLNK(entry.mode):
                real_os.symlink(real_os.readlink(entry.lower), draft)
            elif is_device(entry):
                raise os_error(errno.EPERM)
            else:
                _copy_file(entry.lower if keep_content else os.devnull, draft)
                real_os.chmod(draft, stat.S_IMODE(status.st_mode))
            real_os.utime(draft, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=False)
            real_os.rename(draft, entry.upper)
        entry.in_upper = True
        if entry.is_folder:
            self._tree.note_change()
        return entry.upper

    def remove(self, entry: Entry, *, folder: bool) -> None:
        """Remove a file, or else an empty folder."""
        self._require_removable(entry, folder=folder)
        self._open_parent(entry)
        self._redirect(entry, None)
        if entry.in_upper and folder:
            _remove_upper_folder(entry.upper)
        elif entry.in_upper:
            real_os.unlink(entry.upper)
        self._tree.note_change()

    def rename(self, old: Entry, new: Entry) -> None:
        if not old.mode:
            raise os_error(errno.ENOENT)
        if old.path == new.path:
            return
        if old.is_folder and new.path.startswith(f"{old.path}/"):
            raise os_error(errno.EINVAL)
        if new.mode:
            self._require_removable(new, folder=old.is_folder)
        self._open_parent(old)
        self._open_parent(new)
        if new.is_direct and not old.is_direct:
            self._detach(old)
        if new.in_upper and new.is_folder:
            _remove_upper_folder(new.upper)
        # Readers take no lock. In this order, the new name of a file is never missing or out of date.
        if old.in_upper:
            real_os.rename(old.upper, new.upper)
            self._redirect(new, old.lower if old.is_folder and not new.is_direct else None)
        else:
            self._redirect(new, old.lower)
            if new.in_upper and not new.is_folder:
                real_os.unlink(new.upper)
        self._redirect(old, None)
        self._tree.note_change()

    def _require_removable(self, entry: Entry, *, folder: bool) -> None:
        if not entry.mode:
            raise os_error(errno.ENOENT)
        if entry.is_folder != folder:
            raise os_error(errno.ENOTDIR if folder else errno.EISDIR)
        if folder and self._tree.listing(entry):
            raise os_error(errno.ENOTEMPTY)

    def _open_parent(self, entry: Entry) -> None:
        """Make the upper folder in which an entry is to come or go, if the user could change the real one."""
        if entry.parent is None:
            raise os_error(errno.EBUSY)
        if entry.is_direct:
            return
        if entry.parent.lower:
            _require_permission(entry.parent.lower)
        self.copy_up(entry.parent)

    def _redirect(self, entry: Entry, lower: str | None) -> None:
        if lower == entry.lower:
            return
        with contextlib.suppress(FileExistsError):
            real_os.mkdir(os.path.dirname(entry.redirect))
        with self._draft() as draft:
            real_os.symlink(lower or NOTHING, draft)
            real_os.rename(draft, entry.redirect)

    def _detach(self, entry: Entry) -> None:
        """Copy up all that an entry holds, so that it can move to where no redirect applies."""
        self.copy_up(entry)
        if entry.is_folder:
            for name in self._tree.listing(entry):
                self._detach(self._tree.child(entry, name))
            _remove_redirects(entry.upper)

    @contextlib.contextmanager
    def _draft(self) -> Iterator[str]:
        """Give an unused path, from which a finished entry is renamed into place."""
        draft = f"{self._tree.folder}/{layout.TEMP}/draft-{os.urandom(8).hex()}"
        try:
            yield draft
        except BaseException:
            with contextlib.suppress(OSError):
                real_os.unlink(draft)
            raise


def _require_permission(path: str) -> None:
    """Refuse what the kernel would, since programs try one folder and fall back on another."""
    if not real_os.access(path, os.W_OK):
        raise os_error(errno.EACCES)


def _copy_file(source: str, target: str) -> None:
    # An opener keeps the built-in `open`, which the overlay has replaced, from redirecting the path.
    with open(source, "rb", opener=real_os.open) as reader:
        space = real_os.statvfs(os.path.dirname(target))
        if os.fstat(reader.fileno()).st_size > space.f_bavail * space.f_frsize:
            raise OSError(errno.ENOSPC, "No room for a scratch copy; set TMPDIR to a larger disk")
        with open(target, "xb", opener=real_os.open) as writer:
            while chunk := reader.read(CHUNK_BYTES):
                writer.write(chunk)


def _remove_redirects(upper: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        for name in real_os.listdir(f"{upper}/{REDIRECTS}"):
            real_os.unlink(f"{upper}/{REDIRECTS}/{name}")
        real_os.rmdir(f"{upper}/{REDIRECTS}")


def _remove_upper_folder(upper: str) -> None:
    _remove_redirects(upper)
    real_os.rmdir(upper)
