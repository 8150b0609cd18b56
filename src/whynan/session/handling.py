"""Bad values that the program may be dealing with itself, as a loss scaler or a sampler does.

Their findings are held back. One that the program tests, and then follows with healthy work, is handled.
Any other becomes an ordinary finding.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

from whynan.results.finding import Finding
from whynan.tracing.origins import Origin

MAX_UNRECOVERED = 64
"""After so many bad values in a row at one place, the program is no longer taken to be backing off."""
MAX_SIGHTINGS = 4096
"""The same for one value that is seen again and again. A sampler's trajectory can have a thousand steps."""

Where = tuple[str, int]
"""A file and a line."""


@dataclass(eq=False)
class Episode:
    """The bad values that one line has met since the program last did healthy work."""

    findings: dict[object, Finding] = field(default_factory=dict)
    origins: set[Origin] = field(default_factory=set)
    is_backward: bool = False
    """Whether the line starts a backward pass. Otherwise it reads or tests the value."""
    is_tested: bool = False
    """Whether the value is known to be tested, even if it has no traced origin."""
    only_shows: bool = False
    """Whether the line only shows or records the value, so that a finite one there is no recovery."""
    count: int = 0
    sightings: int = 0


class Handling:
    """A session's open episodes, and the findings of those that ended well."""

    def __init__(self, on_finding: Callable[[Sequence[Finding]], None]) -> None:
        """`on_finding` gets the findings that turn out not to be handled."""
        self.handled: dict[object, Finding] = {}
        self.open: dict[Where, Episode] = {}
        self.tested: set[object] = set()
        """The keys of the origins whose values the program has tested."""
        self.on_change: Callable[[], None] = lambda: None
        """Is called when an origin is first held or first handled, so that a draft can be saved."""
        self._on_finding = on_finding
        self._longest: Counter[Where] = Counter()
        """For each line, the most bad values in a row that the program has recovered from."""
        self._known: set[object] = set()
        self._lock = threading.RLock()

    @property
    def held(self) -> list[Finding]:
        """The findings that are still in doubt, apart from those of origins that were handled before."""
        with self._lock:
            every = [finding for episode in self.open.values() for finding in episode.findings.values()]
        return [finding for finding in every if finding.key not in self.handled]

    def holds(self, origins: Iterable[Origin]) -> bool:
        keys = {origin.key for origin in origins}
        with self._lock:
            return any(origin.key in keys for episode in self.open.values() for origin in episode.origins)

    def hold(
        self,
        where: Where,
        findings: Sequence[Finding],
        origins: Collection[Origin] = (),
        *,
        is_backward: bool = False,
        is_tested: bool = False,
        steers: bool = True,
    ) -> None:
        """Add one sighting of a bad value. An untraced one has no `origins`."""
        with self._lock:
            episode = self.open.setdefault(where, Episode())
            episode.count += not origins or episode.origins.isdisjoint(origins)
            episode.sightings += 1
            episode.origins.update(origins)
            episode.is_backward |= is_backward
            episode.is_tested |= is_tested
            self.tested.update(origin.key for origin in origins if is_tested)
            episode.only_shows = not steers
            episode.findings = {finding.key: finding for finding in findings} | episode.findings
            is_new = not self._known.issuperset(episode.findings)
            self._known.update(episode.findings)
        if (origins and episode.count > MAX_UNRECOVERED) or episode.sightings > MAX_SIGHTINGS:
            self._close(lambda where, episode: False)
        elif is_new:
            self.on_change()

    def as_first_seen(self, findings: Sequence[Finding]) -> list[Finding]:
        """Return the findings of a symptom that stops the run, each as it was first held, if it was."""
        with self._lock:
            episodes = reversed(self.open.values())
            held = {key: finding for episode in episodes for key, finding in episode.findings.items()}
        return [held.get(finding.key, finding) for finding in findings]

    def forget(self, keys: Collection[object]) -> None:
        """Let go of origins that have become findings."""
        with self._lock:
            for holder in (self.handled, *(episode.findings for episode in self.open.values())):
                for key in keys:
                    holder.pop(key, None)

    def presume_tested(self) -> None:
        for episode in list(self.open.values()):
            episode.is_tested = True

    def after_sound_pass(self, where: Where) -> None:
        """The backward pass that `where` starts has given finite gradients."""
        if (episode := self.open.get(where)) and episode.is_backward:
            self.recover()

    def after_sound_read(self, where: Where) -> None:
        """The line `where` has read a finite number, or its test has passed."""
        episode = self.open.get(where)
        waits_for_a_pass = any(each.is_backward for each in list(self.open.values()))
        if episode and not (episode.only_shows or waits_for_a_pass):
            self.recover(episode)

    def recover(self, only: Episode | None = None) -> None:
        """The program has gone on with healthy work. With `only`, that is known of one value alone."""

        def is_handled(where: Where, episode: Episode) -> bool:
            self._longest[where] = max(self._longest[where], episode.count)
            return True

        self._close(is_handled, only)

    def conclude(self, *, has_ended_well: bool) -> None:
        """The program is over. A last episode is handled if its line has recovered from one as long."""
        self._close(lambda where, episode: has_ended_well and episode.count <= self._longest[where])

    def _close(self, has_recovered: Callable[[Where, Episode], bool], only: Episode | None = None) -> None:
        with self._lock:
            closing = {
                where: episode
                for where, episode in self.open.items()
                if only in (None, episode) or not episode.origins.isdisjoint(only.origins if only else ())
            }
            before, unhandled = len(self.handled), list[Finding]()
            for where, episode in closing.items():
                del self.open[where]
                is_tested = episode.is_tested or any(origin.key in self.tested for origin in episode.origins)
                # A line that only shows a value goes with the line that tests it.
                is_only_shown = episode.only_shows and any(
                    not each.only_shows and each.origins & episode.origins for each in closing.values()
                )
                if is_only_shown:
                    continue
                if has_recovered(where, episode) and is_tested:
                    for key, finding in episode.findings.items():
                        self.handled.setdefault(key, finding)
                else:
                    unhandled += episode.findings.values()
        if unhandled:
            self._on_finding(unhandled)
        if len(self.handled) > before:
            self.on_change()
