"""Putting off the tagging of autograd nodes, since the tags of a healthy pass are never read.

A tag is three objects that live as long as the graph. In a model of many small ops, they make Python's
garbage collector the largest single cost of tracing. So in a loop whose passes each free their whole graph,
the sites wait in one flat list, by the numbers of their nodes, and are dropped if the pass goes well.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from whynan.graph.sites import Site
from whynan.torch_internals.autograd import nodes_behind
from whynan.tracing.origins import Origin

SITE = "whynan_site"
ORIGINS = "whynan_origins"
"""The keys in a node's metadata: its forward op's site, and the bad values which that op made."""
MAX_WAITING = 1 << 15
"""Beyond this, nodes are tagged at once. No site is dropped before its node has been freed."""
_WIDTH = len(Site._fields)


class NodeLog:
    """Each thread numbers its nodes by itself. So this is open only while the main thread alone makes any."""

    def __init__(self) -> None:
        self.room = 0
        """How many more sites may be added."""
        self._fields: list[Any] = []
        self._starts: dict[int, int] = {}
        """Where in `_fields` the site of each node begins."""
        self._left: dict[int, Site] = {}
        """The sites of nodes that were in no pass, such as a metric's. They may be alive."""
        self._origins: dict[int, list[Origin]] = {}

    def add(self, number: int, site: Site) -> None:
        self.room -= 1
        self._starts[number] = len(self._fields)
        self._fields += site

    def disown(self, number: int) -> None:
        """Another thread has made a node with this number, which must not get the main thread's site."""
        self.room = 0
        self._starts.pop(number, None)
        self._left.pop(number, None)

    def add_origin(self, number: int, origin: Origin) -> bool:
        """Keep an origin for a node's tag, or return False if it is not of that node's op."""
        if (site := self._site(number)) is None or site.clock != origin.site.clock:
            return False
        self._origins.setdefault(number, []).append(origin)
        return True

    def tag(self, node: Any, number: int) -> None:
        """Give a node its tag, if that is waiting here. An op that made no node may have its number."""
        site = self._site(number)
        if site and is_named_for(node, site) and node.metadata.setdefault(SITE, site) is site:
            self._starts.pop(number, None)
            self._left.pop(number, None)
            if origins := self._origins.pop(number, None):
                node.metadata[ORIGINS] = origins

    def tag_graph(self, roots: Iterable[Any]) -> None:
        if self._starts or self._left:
            for node, number in nodes_behind(roots).items():
                self.tag(node, number)

    def restart(self, freed: Collection[int], *, is_alone: bool) -> None:
        """Drop the sites of the nodes that a pass has freed, and make room for those of the next."""
        for number in self._starts.keys() - freed:
            if site := self._site(number):
                self._left[number] = site
        for number in freed if self._left or self._origins else ():
            self._left.pop(number, None)
            self._origins.pop(number, None)
        self._starts, self._fields, self.room = {}, [], (MAX_WAITING - len(self._left)) * is_alone

    def _site(self, number: int) -> Site | None:
        if (start := self._starts.get(number)) is None:
            return self._left.get(number)
        return Site._make(self._fields[start : start + _WIDTH])


def is_named_for(node: Any, site: Site) -> bool:
    """Return whether a node has the name of a site's op, as `SoftmaxBackward0` has that of `_softmax`."""
    return bool(node.name().rpartition("::")[2].lower().startswith(site.op.name.replace("_", "")))
