"""Process groups: their store, the number of each collective, and breaking their connections."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from whynan import faults

_UNUSED_TAG = 2**31 - 1


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def connect(address: str, port: int) -> Any:
    return torch._C._distributed_c10d.TCPStore(address, port, is_master=False, timeout=timedelta(seconds=30))


def prefixed(prefix: str, store: Any) -> Any:
    return torch._C._distributed_c10d.PrefixStore(prefix, store)


def group_in(arguments: dict[str, Any]) -> Any:
    """Return the process group of a collective op, given its arguments by name. None if it takes none."""
    group = arguments.get("process_group", arguments.get("group_name"))
    if isinstance(group, str):
        return dist.distributed_c10d._resolve_process_group(group)  # type: ignore[attr-defined, arg-type]
    return dist.ProcessGroup.unbox(group) if isinstance(group, torch.ScriptObject) else group


def label_of(group: Any) -> str:
    """Return a key for `group` that is the same on its members. A mesh's rows can share a `group_name`."""
    return f"{group.group_name}/{dist.get_global_rank(group, 0)}"


def operations_issued(group: Any) -> int:
    """Return how many collectives this rank has issued on `group`. Gloo counts sends and receives too."""
    count: int = group._get_sequence_number_for_group()
    return count


def disconnect(groups: Iterable[Any]) -> None:
    """Break this rank's connections, so that collectives which wait for it raise and do not hang."""
    for group in groups:
        if _has_gloo(group):
            _time_out(group)
        with faults.suppress(RuntimeError):
            group.abort()


def _time_out(group: Any) -> None:
    """Close a Gloo group's connections by letting a receive time out. Gloo's `abort` does nothing."""
    for distance in range(1, group.size()):
        peer = (group.rank() + distance) % group.size()
        try:
            group.recv([torch.zeros(1, device="cpu")], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
        except faults.ours(RuntimeError) as error:
            if "Timed out" in str(error):  # otherwise that peer had gone already
                return


def _has_gloo(group: Any) -> bool:
    cpu = torch.device("cpu")
    return cpu in group._device_types and group._get_backend(cpu).name() == "gloo"


def all_groups() -> list[Any]:
    """Return this rank's process groups that have more than one member."""
    return [group for group in dist.distributed_c10d._world.pg_map if group.size() > 1]


def device_for_collectives(preferred: Iterable[torch.device]) -> torch.device:
    """Return a device that the default group can reduce on: the first of `preferred`, if any will do."""
    world: Any = dist.group.WORLD
    supported = {device.type for device in world._device_types}
    usable = (device for device in preferred if device.type in supported)
    return next(usable, None) or torch.device(dist.distributed_c10d._get_object_coll_device(world))


def is_joining(wrapper: nn.Module | None) -> bool:
    """Return whether DDP runs under `Join`, where a rank that is out of data joins only DDP's collectives."""
    return bool(getattr(getattr(wrapper, "_join_config", None), "enable", False))
