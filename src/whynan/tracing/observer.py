"""What the tracer tells its owner, who decides whether any of it matters."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from whynan.graph.calls import Call
from whynan.graph.sites import Site
from whynan.results.finding import BadValue
from whynan.tracing.origins import Exported, Flow, Origin
from whynan.tracing.surroundings import Surroundings


class UseKind(enum.Enum):
    """The ways in which a bad value can reach Python, or steer the program, without staying in a tensor."""

    TO_PYTHON = enum.auto()
    TO_NUMPY = enum.auto()
    SAVED = enum.auto()
    PRINTED = enum.auto()
    CAST_TO_INTEGER = enum.auto()
    CHOSE = enum.auto()
    """It decided the result of `argmax` or the like."""
    CHOICE_USED = enum.auto()
    """It decided the indices that `max` or `sort` returned, and the program went on to use them."""
    TESTED = enum.auto()
    """The program's own test for bad values came out as one bool."""


class Use(NamedTuple):
    """One such use of computed bad values."""

    kind: UseKind
    site: Site
    flows: Sequence[Flow]
    value: BadValue


class Observer:
    """Hears of what only the tracer can see. This base class ignores it all."""

    def on_use(self, use: Use) -> None: ...

    def on_test(self, flows: Sequence[Flow]) -> None:
        """The program or a library is looking for bad values in a tensor that holds these."""

    def on_sound_read(self, site: Site) -> None:
        """A number or a truth value that no bad value decided is going to Python."""

    def on_bad_parameters(self, parameters: Iterable[Tensor]) -> None:
        """An op has written bad values to these parameters."""

    def before_model(self) -> None:
        """An outermost module is about to be called."""

    def after_model(self, model: nn.Module, since: int) -> None:
        """An outermost module has returned, and its call made bad values.

        `since` is the clock at its start.
        """


class Exporter(Protocol):
    """Describes bad values that are about to leave the process, since their evidence cannot follow them."""

    def before_collective(self, call: Call, sent: list[Flow]) -> None:
        """A collective is about to be issued, with these flows in this rank's part.

        Usually there are none.
        """

    def export(self, origin: Origin, around: Surroundings) -> Exported:
        """Return what to send with a worker's batch. It must pickle."""

    def for_worker(self) -> Callable[[], Exporter]:
        """Return a function that makes a worker's exporter. It must pickle."""
