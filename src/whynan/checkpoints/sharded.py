"""Reading a folder that torch.distributed.checkpoint wrote, without torch.distributed."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from whynan.checkpoints.formats import ZIP_MAGIC, read_archive, refusing_damage
from whynan.checkpoints.rebuilding import Rebuilder
from whynan.checkpoints.stand_ins import InertUnpickler
from whynan.checkpoints.stored import Extent, SortedStateDict, StoredTensor, Unreadable

METADATA = ".metadata"


def read_distributed(folder: Path) -> dict[Any, Any]:
    """Return the nested dict that was saved, with each tensor's shards as its pieces."""
    with refusing_damage():
        with (folder / METADATA).open("rb") as file:
            metadata = InertUnpickler(file).load().state
        rebuild = Rebuilder({}).rebuild
        shards = defaultdict(list)
        for index, place in metadata["storage_data"].items():
            value = read_archive(_extent(folder, place.state))
            shards[index.state["fqn"]].append((rebuild(index.state.get("offset")), value))
        paths = metadata.get("planner_data") or {}
        tree: dict[Any, Any] = {}
        for name, description in metadata["state_dict_metadata"].items():
            *parents, key = paths.get(name, (name,))
            holder = tree
            for parent in parents:
                holder = holder.setdefault(parent, {})
            shape = rebuild((description.state or {}).get("size"))
            holder[key] = shards[name][0][1] if shape is None else _joined(shape, shards[name])
        return _with_state_dicts(tree)


def _extent(folder: Path, place: dict[str, Any]) -> Extent:
    file = folder / Path(place["relative_path"]).name
    if transforms := place.get("transform_descriptors"):
        raise Unreadable(f"its shards are encoded with {transforms[0]}, so they cannot be mapped")
    if not file.is_file():
        raise Unreadable(f"its shard {file.name} is missing")
    if file.stat().st_size < place["offset"] + place["length"]:
        raise Unreadable(f"its shard {file.name} is cut short")
    extent = Extent(file, place["offset"], place["length"])
    if extent.window(0, len(ZIP_MAGIC)).tobytes() != ZIP_MAGIC:
        raise Unreadable(f"its shard {file.name} is damaged, or is not in the default format")
    return extent


def _joined(shape: list[int], shards: list[tuple[list[int], StoredTensor]]) -> StoredTensor:
    pieces = [replace(piece, corner=tuple(corner)) for corner, shard in shards for piece in shard.pieces]
    return StoredTensor(shards[0][1].dtype, tuple(shape), tuple(pieces))


def _with_state_dicts(tree: dict[Any, Any]) -> dict[Any, Any]:
    """Mark each dict of tensors alone as one whose order is lost: the ranks' entries were merged."""
    if all(isinstance(value, StoredTensor) for value in tree.values()):
        return SortedStateDict(tree)
    return {key: _with_state_dicts(value) if type(value) is dict else value for key, value in tree.items()}
