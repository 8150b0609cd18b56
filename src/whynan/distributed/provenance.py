"""Finding the rank that made a value which a collective delivered.

The maker may have no symptom of its own: under FSDP the bad gradient can fall in another rank's
shard. So a rank that is about to send bad values posts their diagnosis first, under the number of
the collective, which every member of the group knows. Whoever has the values can find the post.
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
"""How many sends or receives there have been, by group, origin and destination."""
_counted_by_gloo: Counter[str] = Counter()
"""How many of a group's operations were messages, which not every member took part in."""


class CollectiveProvenance:
    def __init__(self) -> None:
        self._names: dict[int, str] = {}
        self._posted: deque[str] = deque()

    def announce(self, call: Call, sent: list[Flow], explain: Callable[[Flow], Finding]) -> None:
        """Call this before each collective is issued, with the flows that this rank puts into it."""
        if (name := _name(call)) is None:
            return
        self._names[call.site.clock] = name
        if len(self._names) > MAX_REMEMBERED:
            del self._names[next(iter(self._names))]
        if sent and (store := job_store()):
            self._post(store, name, sent, explain)

    def trace_back(self, received: Finding, collective: Site) -> list[Finding]:
        """The senders' findings for a value that `collective` wrote, with this rank's symptom."""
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
        if (name := self._names.get(collective.clock)) is None:
            return []
        posts = [unpack(line) for line in store.lines(name)]
        return merge({post[0].rank or 0: post for post in posts}, count_makers=False)


def _name(call: Call) -> str | None:
    """The same on every rank that takes part in `call`, and for no other call."""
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
