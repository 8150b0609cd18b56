"""Which checkpoints a path stands for, and reading one that is made of several files."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from whynan.checkpoints.formats import read_file, refusing_damage
from whynan.checkpoints.sharded import METADATA, read_distributed
from whynan.checkpoints.stored import SortedStateDict, StateDict, Unreadable

SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".pth.tar", ".pt.tar")
INDEXES = (".safetensors.index.json", ".bin.index.json")
TRAINER_STATE = "trainer_state.json"
SHARD = re.compile(r"(.*)-\d+-of-(\d+)(\.\w+)")
TRAINER_CHECKPOINT = re.compile(r"checkpoint[-_]\d+")
ONE_CHECKPOINT = re.compile(
    r"\.metadata|trainer_state\.json|.*\.distcp|.*\.(safetensors|bin)\.index\.json|.*-\d+-of-\d+\.\w+"
    r"|(pytorch_|adapter_|diffusion_pytorch_)?model\.(safetensors|bin)"
    r"|optimizer\.(pt|pth|bin)|.*_model_states\.pt|zero_to_fp32\.py"
)
"""A file with such a name shows that its folder is one checkpoint, and not a collection of them."""


def natural_key(name: str) -> list[tuple[str, int]]:
    """Sort checkpoint-900 before checkpoint-1000."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d*)", name)]


def checkpoints_at(path: Path) -> list[Path]:
    """Return `path` if it is one checkpoint, and the checkpoints in it if it is a run's folder."""
    with refusing_damage():
        if not path.is_dir():
            return [path.parent if path.name == METADATA and path.exists() else path]
        if found := list(_search(path)):
            return found
    raise Unreadable("there is no checkpoint in this folder")


def _search(folder: Path) -> Iterator[Path]:
    children = _children(folder)
    is_one = any(ONE_CHECKPOINT.fullmatch(child.name) for child in children)
    for child in children:
        if _is_subfolder(child):
            if not is_one or TRAINER_CHECKPOINT.fullmatch(child.name):
                yield from _search(child)
        elif not is_one and _is_tensor_file(child):
            yield child
    if is_one:
        yield folder


def _children(folder: Path) -> list[Path]:
    return sorted(folder.iterdir(), key=lambda child: natural_key(child.name))


def _is_subfolder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink() and not path.name.startswith(".")


def _is_tensor_file(path: Path) -> bool:
    return path.name.endswith(SUFFIXES) and not path.name.startswith(".") and not path.is_dir()


def read_checkpoint(path: Path) -> Any:
    """Return the tree of a file, of the shards that an index lists, or of a folder by file name."""
    with refusing_damage():
        if path.is_dir():
            return _read_folder(path)
        return _read_shards(_listed_shards(path)) if path.name.endswith(INDEXES) else read_file(path)


def _read_folder(folder: Path) -> dict[Any, Any]:
    children = _children(folder)
    tree: dict[Any, Any] = {}
    if (folder / METADATA).exists():
        tree = read_distributed(folder)
    elif any(child.suffix == ".distcp" for child in children):
        raise Unreadable(f"it has shards but no {METADATA}, so its saving did not finish")
    groups: dict[str, list[Path]] = {}
    for index in (child for child in children if child.name.endswith(INDEXES)):
        with _blaming(index):
            groups[index.name.removesuffix(".index.json")] = _listed_shards(index)
    listed = {shard for shards in groups.values() for shard in shards}
    for child in children:
        if child in listed:
            continue
        if _is_tensor_file(child) and (shard := SHARD.fullmatch(child.name)):
            siblings = [
                c for c in children if (m := SHARD.fullmatch(c.name)) and m.groups() == shard.groups()
            ]
            if len(siblings) < int(shard[2]):
                raise Unreadable(f"it has only {len(siblings)} of its {int(shard[2])} shards")
            groups.setdefault(shard[1] + shard[3], siblings)
            continue
        with _blaming(child):
            if _is_tensor_file(child):
                tree[child.name] = read_file(child)
            elif child.name == TRAINER_STATE:
                tree[child.name] = _trainer_state(child)
            elif _is_subfolder(child) and not TRAINER_CHECKPOINT.fullmatch(child.name):
                tree[child.name] = _read_folder(child)
    return {name: _read_shards(shards) for name, shards in groups.items()} | tree


@contextmanager
def _blaming(file: Path) -> Iterator[None]:
    try:
        with refusing_damage():
            yield
    except Unreadable as error:
        raise Unreadable(f"{file.name}: {error}") from None


def _listed_shards(index: Path) -> list[Path]:
    names = set(json.loads(index.read_bytes())["weight_map"].values())
    return [index.with_name(Path(name).name) for name in sorted(names, key=natural_key)]


def _read_shards(shards: Sequence[Path]) -> StateDict:
    merged = SortedStateDict()
    for shard in shards:
        with _blaming(shard):
            merged.update(read_file(shard))
    return merged


def _trainer_state(path: Path) -> dict[str, Any]:
    state = json.loads(path.read_bytes())
    log: dict[int, dict[str, Any]] = {}
    for row in state.get("log_history", ()):
        log.setdefault(row.get("step"), {}).update(row)
    return {"global_step": state.get("global_step"), "log_history": {"step": log}}
