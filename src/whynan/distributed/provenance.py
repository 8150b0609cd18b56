"""Find the rank that made a bad value which a collective delivered.

That rank may have no symptom of its own: under FSDP the bad gradient can fall in another rank's shard. So a
rank that is about to send bad values first posts their diagnosis in the job's store. The key holds the
collective's sequence number, which every member of the group knows, so any receiver can find the post.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace

from whynan.distributed.merging import merge
from whynan.distributed.store import JobStore, job_store, pack, unpack
from whynan.graph.calls import Call
from whynan.graph.sites import Site
from whynan.results.finding import Finding
from whynan.torch_internals.process_groups import group_in, label_of, operations_issued
from whynan.tracing.origins import Flow, OriginKind

MAX_REMEMBERED = 4096
MAX_POSTED = 256
MAX_ORIGINS = 4

_messages: Counter[tuple[str, int, int]] = Counter()
"""The number of sends or receives so far, by group, source rank and destination rank."""
_counted_by_gloo: Counter[str] = Counter()
"""By group, the sends and receives that Gloo has added to its sequence number, on two ranks only."""


class CollectiveProvenance:
    """Posts findings for the bad values that this rank sends, and looks up those for what it receives."""

    def __init__(self) -> None:
        self._keys_by_clock: dict[int, str] = {}
        self._posted: deque[str] = deque()

    def announce(self, call: Call, sent: list[Flow], explain: Callable[[Flow], Finding]) -> None:
        """Note a collective that is about to be issued, and post a finding for the flows that it sends."""
        if (name := _collective_key(call)) is None:
            return
        self._keys_by_clock[call.site.clock] = name
        if len(self._keys_by_clock) > MAX_REMEMBERED:
            del self._keys_by_clock[next(iter(self._keys_by_clock))]
        if sent and (store := job_store()):
            self._post(store, name, sent, explain)

    def trace_back(self, received: Finding, collective: Site) -> list[Finding]:
        """Return the senders' findings for a value that `collective` wrote, with this rank's symptom."""
        if (store := job_store()) is None:
            return [received]
        symptom = received.symptom and replace(
            received.symptom, text=f"on rank {store.rank} {received.symptom.text}"
        )
        findings = self._sent_by(store, collective)
        if not findings:
            doubt = (
                "No rank told of sending it. Its maker is not traced, or it was a deliberate infinity there, "
                "or finite values overflowed in the collective's own sum."
            )
            return [replace(received, symptom=symptom).noted(doubt)]
        route = f"It reached rank {store.rank} through {collective.op.name.strip('_').removesuffix('_base')}."
        return [
            replace(each, symptom=received.symptom)
            if each.rank == store.rank
            else replace(each, symptom=symptom).noted(route)
            for each in findings
        ]

    def _post(self, store: JobStore, name: str, sent: list[Flow], explain: Callable[[Flow], Finding]) -> None:
        own = [flow for flow in sent if not flow.origin.is_low_priority]
        findings = [explain(flow) for flow in own[:MAX_ORIGINS]]
        for flow in sent:
            if not own and flow.origin.kind is OriginKind.RECEIVED:  # It is only passing through this rank.
                findings += self._sent_by(store, flow.origin.site)
        if findings and store.count(f"{name}/senders", 1) <= MAX_ORIGINS:
            store.add_line(name, pack(findings))
        if findings:
            self._posted.append(name)
        if len(self._posted) > MAX_POSTED:
            oldest = self._posted.popleft()
            store.remove(oldest)
            store.remove(f"{oldest}/senders")

    def _sent_by(self, store: JobStore, collective: Site) -> list[Finding]:
        if (name := self._keys_by_clock.get(collective.clock)) is None:
            return []
        posts = [unpack(line) for line in store.lines(name)]
        return merge({post[0].rank or 0: post for post in posts}, count_makers=False)


def _collective_key(call: Call) -> str | None:
    """Return a store key that is the same on every rank that takes part in `call`, and unique to it."""
    arguments = call.named()
    if (group := group_in(arguments)) is None:
        return None
    label = label_of(group)
    if call.op.name.startswith(("send", "recv")):
        route = (label, arguments.get("src", group.rank()), arguments.get("dst", group.rank()))
        _messages[route] += 1
        _counted_by_gloo[label] += call.args[0][0].is_cpu
        return f"sent/{label}/{route[1]} to {route[2]}/{_messages[route]}"
    return f"sent/{label}/{call.op.name}/{operations_issued(group) - _counted_by_gloo[label]}"
