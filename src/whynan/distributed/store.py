"""A notice store that all ranks share. Unlike a collective, it needs no other rank to take part."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from whynan.results import codec
from whynan.results.finding import Finding
from whynan.torch_internals.process_groups import connect, default_store, prefixed

Unreachable = RuntimeError
"""What the store raises once its host has gone. Each rank then acts as if it were alone."""

_ranks: dict[int, int] = {}
"""By process, the rank that it had when a store was last seen."""


@dataclass(frozen=True)
class JobStore:
    """Each method returns only once the store has answered, so what it did is there for all to see."""

    store: Any
    rank: int
    size: int

    def post(self, key: str, text: str = "posted") -> str:
        """The first text posted under a key stays there, and is returned."""
        return str(self.store.compare_set(key, "", text).decode())

    def read(self, key: str, patience: float = 0.0) -> str | None:
        """What is posted under `key`, now or within `patience` seconds."""
        return self.store.get(key).decode() if wait_until(lambda: self.store.check([key]), patience) else None

    def add_line(self, key: str, line: str) -> None:
        self.store.append(key, line + "\n")
        self.store.check([key])  # append does not wait for an answer

    def lines(self, key: str) -> list[str]:
        return (self.read(key) or "").splitlines()

    def remove(self, key: str) -> None:
        self.store.delete_key(key)

    def count(self, key: str, change: int = 0) -> int:
        return int(self.store.add(key, change))

    def claim(self, key: str) -> bool:
        """True for the first rank to ask, once."""
        return self.count(key, 1) == 1


def is_in_a_job() -> bool:
    is_ready = dist.is_available() and dist.is_initialized()
    return is_ready and dist.get_world_size() > 1 and dist.get_backend() != "fake"


def job_store() -> JobStore | None:
    """The store of this process's job, or None where it is alone."""
    if not dist.is_available():
        return None
    store = None
    # torchrun's own store is there before the process group is made, and after it is destroyed.
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and os.environ.get("WORLD_SIZE", "1") != "1":
        store = _launchers_store(os.getpid())
    elif is_in_a_job():
        store = JobStore(prefixed("whynan", default_store()), dist.get_rank(), dist.get_world_size())
    if store:
        _ranks[os.getpid()] = store.rank
    return store


def own_rank() -> int | None:
    """This process's rank, even after its process group has been destroyed."""
    job_store()
    return _ranks.get(os.getpid())


@functools.cache
def _launchers_store(process: int) -> JobStore | None:
    """Cached by process, because a forked child must not share its parent's connection."""
    environment = os.environ
    try:
        store = connect(environment["MASTER_ADDR"], int(environment["MASTER_PORT"]))
        prefix = f"whynan/{environment.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        return JobStore(prefixed(prefix, store), int(environment["RANK"]), int(environment["WORLD_SIZE"]))
    except (KeyError, ValueError, Unreachable):
        return None


def wait_until(condition: Callable[[], object], patience: float) -> bool:
    """Polls, since the store's own wait logs a warning when it times out."""
    deadline, pause = time.monotonic() + patience, 0.005
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause)
        pause = min(2 * pause, 0.25)
    return True


def digest(subject: object) -> str:
    """A short key that is the same on every rank."""
    return hashlib.sha256(repr(subject).encode()).hexdigest()[:32]


def pack(findings: Iterable[Finding]) -> str:
    """One line of JSON."""
    return json.dumps(codec.encode(list(findings)))


def unpack(line: str) -> list[Finding]:
    return [codec.decode(Finding, entry, "a finding from another rank") for entry in json.loads(line)]
