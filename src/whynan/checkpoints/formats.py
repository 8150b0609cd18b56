"""Reading one file, of torch or of safetensors, into a tree whose tensors stay on disk."""

from __future__ import annotations

import io
import json
import pickle
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import safetensors
import torch

from whynan.checkpoints.rebuilding import Rebuilder, dtype_named, storage_dtype
from whynan.checkpoints.stand_ins import InertUnpickler
from whynan.checkpoints.stored import Extent, SortedStateDict, Unreadable, dense
from whynan.results.files import reason_for

ZIP_MAGIC = b"PK\x03\x04"
LEGACY_MAGICS = tuple(
    pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol)
    for protocol in range(pickle.HIGHEST_PROTOCOL + 1)
)
LFS_MAGIC = b"version https://git-lfs"
BIG_ENDIAN = "it was saved on a big-endian machine"

SAFETENSORS_FLOATS = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
SAFETENSORS_WITHOUT_NAN = ("BOOL", "I", "U", "F4", "F6_")


@contextmanager
def refusing_damage() -> Iterator[None]:
    """Turn an error from parsing into a refusal. A damaged pickle or archive can raise nearly any."""
    try:
        yield
    except Unreadable:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.filename:
            raise Unreadable(reason_for(error)) from None
        if isinstance(error, RecursionError):
            raise Unreadable("its objects are nested too deeply") from None
        detail = " ".join(str(error).split())[:100] or type(error).__name__
        raise Unreadable(f"it is cut short or damaged ({detail})") from None


def read_file(path: Path) -> Any:
    """Return what a file holds. Its first bytes decide the format, whatever its name."""
    with refusing_damage():
        size = path.stat().st_size
        if not path.is_file():
            raise Unreadable("it is not a regular file")
        with path.open("rb") as file:
            head = file.read(64)
            if head.startswith(ZIP_MAGIC):
                return read_archive(Extent(path, 0, size))
            if head.startswith(LEGACY_MAGICS):
                return _read_legacy(path, file, size)
            if head[4:9] == b"\0\0\0\0{":  # the upper half of the header's length, and its first byte
                return _read_safetensors(path, file)
    if head.startswith(LFS_MAGIC):
        raise Unreadable("it is a Git LFS pointer; `git lfs pull` fetches the file itself")
    raise Unreadable("it is not a torch or safetensors file" if head else "it is empty")


class _ExtentFile(io.RawIOBase):
    """An extent as a file. A distributed checkpoint keeps many archives in one file."""

    def __init__(self, extent: Extent) -> None:
        self._extent, self._position = extent, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, (0, self._position, self._extent.length)[whence] + offset)
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = self._extent.length - self._position
        length = left if size < 0 else min(size, left)
        content = self._extent.window(self._position, length).tobytes() if length > 0 else b""
        self._position += len(content)
        return content


def read_archive(whole: Extent) -> Any:
    """Return what `torch.save` wrote in its zip format."""
    file = _ExtentFile(whole)
    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile:
        raise Unreadable("it is cut short or damaged (the archive has no table of contents)") from None
    records = {record.filename.partition("/")[2]: record for record in archive.infolist()}
    if "data.pkl" not in records:
        raise Unreadable("it is a zip archive, but not one that torch.save wrote")
    if "byteorder" in records and _content(archive, records["byteorder"]) == b"big":
        raise Unreadable(BIG_ENDIAN)
    extents = {}
    for name, record in records.items():
        if name.startswith("data/") and not record.is_dir():
            if record.compress_type != zipfile.ZIP_STORED:
                raise Unreadable("it was compressed after torch.save wrote it, so it cannot be mapped")
            file.seek(record.header_offset)
            name_length, extra_length = struct.unpack("<26xHH", file.read(30))
            start = whole.start + file.tell() + name_length + extra_length
            extents[name.removeprefix("data/")] = Extent(whole.source, start, record.file_size, record.CRC)
    pickled = io.BytesIO(_content(archive, records["data.pkl"]))
    return Rebuilder(extents).rebuild(InertUnpickler(pickled).load())


def _content(archive: zipfile.ZipFile, record: zipfile.ZipInfo) -> bytes:
    if not record.CRC:  # torch can be told to write no checksums, and zipfile checks any that a record has.
        del record.CRC
    return archive.read(record)


def _read_legacy(path: Path, file: IO[bytes], size: int) -> Any:
    """Read five pickles, and then find each storage behind its number of elements."""
    file.seek(0)
    _magic, _version, system = (InertUnpickler(file).load() for _ in range(3))
    if not system["little_endian"]:
        raise Unreadable(BIG_ENDIAN)
    unpickler = InertUnpickler(file)
    content = unpickler.load()
    dtypes = {storage.arguments[1]: storage_dtype(storage) for storage in unpickler.storages}
    extents = {}
    for key in InertUnpickler(file).load():
        length = int.from_bytes(file.read(8), "little") * dtypes[key].itemsize
        extents[key] = Extent(path, file.tell(), length)
        if file.seek(length, io.SEEK_CUR) > size:
            raise Unreadable("it is cut short or damaged (a tensor's data is missing)")
    return Rebuilder(extents).rebuild(content)


def _read_safetensors(path: Path, file: IO[bytes]) -> SortedStateDict:
    with safetensors.safe_open(path, "numpy"):  # It checks the header, but does not tell the offsets.
        file.seek(0)
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    header.pop("__metadata__", None)
    tensors = SortedStateDict()
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        extent = Extent(path, file.tell() + begin, end - begin)
        if entry["dtype"].startswith(SAFETENSORS_WITHOUT_NAN):
            tensors[name] = dense(extent, torch.uint8, (extent.length,))
        else:
            dtype = dtype_named(SAFETENSORS_FLOATS.get(entry["dtype"], entry["dtype"]))
            tensors[name] = dense(extent, dtype, tuple(entry["shape"]))
    return tensors
