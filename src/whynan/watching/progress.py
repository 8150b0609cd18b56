"""What outlasts one `watch`, since a loop usually makes a new one for each epoch."""

from __future__ import annotations

from collections.abc import Callable
from weakref import WeakKeyDictionary

from torch.optim import Optimizer

from whynan.distributed.print_once import warn_once
from whynan.recording.recorder import Recorder
from whynan.results.finding import Finding
from whynan.results.history import Alert
from whynan.watching.parts import Parts
from whynan.watching.peers import Peers
from whynan.watching.policy import Policy


class Progress:
    """It holds neither the model nor the optimizer, so that both can be freed."""

    def __init__(self, parts: Parts | None, policy: Policy, step: int = 0) -> None:
        self.recorder = Recorder(
            parts.models if parts else (),
            step=step,
            sink=policy.writer,
            on_alert=self._warn,
            user_code=tuple(policy.settings.user_code),
        )
        self.findings: list[Finding] = []
        self.shown: set[object] = set()
        """The keys of the findings that were printed, as opposed to raised."""
        self.skipped = 0
        self.skipped_in_a_row = 0
        self.passes_per_step = (1, 1)
        """In the last two steps, since an epoch's last step is often a short one."""
        self.bad_from_the_start: frozenset[str] | None = None
        """The weights and optimizer states that no watched update can be blamed for."""
        self.active: Callable[..., None] | None = None
        """While a pass is under way, the function that abandons it."""
        self.is_replaying = False
        self.is_traced = False
        """Whether the last pass ran inside a trace, which does its own reporting."""
        self.from_command_line = False
        """Whether its options are those of `whynan run`, which advice should then spell as flags."""
        self.peers = Peers()
        for observer in observers:
            observer(self)

    @property
    def is_busy(self) -> bool:
        return self.is_replaying or self.active is not None

    def _warn(self, alert: Alert) -> None:
        if not self.is_traced:
            warn_once(alert)


by_optimizer: WeakKeyDictionary[Optimizer, Progress] = WeakKeyDictionary()
observers: list[Callable[[Progress], None]] = []
"""Each is told of every new Progress, so that `whynan run --watch` can report on them all."""


def progress_of(parts: Parts, policy: Policy) -> Progress:
    first = parts.optimizers[0]
    if first not in by_optimizer:
        by_optimizer[first] = Progress(parts, policy)
    elif policy.writer is not None:  # an epoch may bring a writer of its own
        by_optimizer[first].recorder.sink = policy.writer
    return by_optimizer[first]
