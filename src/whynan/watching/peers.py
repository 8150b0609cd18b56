"""Agreeing with the other processes that train the same model."""

from __future__ import annotations

from typing import Protocol

from whynan.results.finding import Finding


class Peers(Protocol):
    """Every process calls `any` and `choose` at the same points of its step, so each may be a collective."""

    @property
    def alone(self) -> bool:
        """Whether a replay may be cut short, since no other process waits for its collectives."""

    @property
    def speaks(self) -> bool:
        """Whether this is the one process that prints and saves."""

    def any(self, failed: bool) -> bool:
        """Whether the check failed in any process. Called once for each check."""

    def choose(self, findings: list[Finding]) -> list[Finding]:
        """The findings that all report, given this process's own. Called once for each replay.

        At least one process has a finding. One with no origin should yield to one that has.
        """


class Alone:
    alone = True
    speaks = True

    def any(self, failed: bool) -> bool:
        return failed

    def choose(self, findings: list[Finding]) -> list[Finding]:
        return findings


def current_peers() -> Peers:
    return Alone()
