"""Sending magnitudes to the user's TensorBoard writer or function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol


class SummaryWriter(Protocol):
    def add_scalar(self, tag: str, value: float, step: int, /) -> object: ...


Writer = SummaryWriter | Callable[[dict[str, float], int], object]
"""A TensorBoard writer, or a function of (scalars by tag, step)."""


def send(writer: Writer | None, scalars: dict[str, float], step: int) -> None:
    if add_scalar := getattr(writer, "add_scalar", None):
        for tag, value in scalars.items():
            add_scalar(tag, value, step)
    elif scalars and callable(writer):
        writer(scalars, step)
