"""Finding the rank that made a value which a collective delivered.

The maker may have no symptom of its own: under FSDP the bad gradient can fall in another rank's
shard. So a rank that is about to send bad values posts their diagnosis first, under the number of
the collective, which every member of the group knows. Whoever has the values can find the post.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace

from whynan.distributed.board import Board, current_board, pack, unpack
from whynan.distributed.merging import merge
from whynan.results.finding import Finding
from whynan.torch_internals.process_groups import group_in, label_of, operations_issued
from whynan.tracing.calls import Call
from whynan.tracing.sites import Site
from whynan.tracing.sources import Flow, Kind

MOST_REMEMBERED = 4096
MOST_POSTED = 256
MOST_ORIGINS = 4

_messages: Counter[tuple[str, int, int]] = Counter()
"""How many sends or receives there have been, by group, source and destination."""
_counted_by_gloo: Counter[str] = Counter()
"""How many of a group's operations were messages, which not every member took part in."""


class Deliveries:
    def __init__(self, diagnose: Callable[[Flow], Finding]) -> None:
        self._diagnose = diagnose
        self._names: dict[int, str] = {}
        self._posted: deque[str] = deque()

    def announce(self, call: Call, sent: list[Flow]) -> None:
        """Call this before each collective is issued, with the flows that this rank puts into it."""
        if (name := _name(call)) is None:
            return
        self._names[call.site.clock] = name
        if len(self._names) > MOST_REMEMBERED:
            del self._names[next(iter(self._names))]
        if sent and (board := current_board()):
            self._post(board, name, sent)

    def trace_back(self, received: Finding, collective: Site) -> list[Finding]:
        """The senders' findings for a value that `collective` wrote, with this rank's symptom."""
        if (board := current_board()) is None:
            return [received]
        symptom = received.symptom and replace(
            received.symptom, text=f"on rank {board.rank} {received.symptom.text}"
        )
        findings = self._sent_by(board, collective)
        if not findings:
            doubt = (
                "No rank told of sending it. Its maker is not traced, or it was a deliberate infinity there, "
                "or finite values overflowed in the collective's own sum."
            )
            return [replace(received, symptom=symptom).noted(doubt)]
        route = f"It reached rank {board.rank} through {collective.op.name.strip('_').removesuffix('_base')}."
        return [
            replace(each, symptom=received.symptom)
            if each.rank == board.rank
            else replace(each, symptom=symptom).noted(route)
            for each in findings
        ]

    def _post(self, board: Board, name: str, sent: list[Flow]) -> None:
        own = [flow for flow in sent if not flow.source.is_decoy]
        findings = [self._diagnose(flow) for flow in own[:MOST_ORIGINS]]
        for flow in [] if own else sent:  # it is only passing through this rank
            if flow.source.kind is Kind.RECEIVED:
                findings += self._sent_by(board, flow.source.site)
        if findings and board.count(f"{name}/senders", 1) <= MOST_ORIGINS:
            board.add_line(name, pack(findings))
        if findings:
            self._posted.append(name)
        if len(self._posted) > MOST_POSTED:
            oldest = self._posted.popleft()
            board.remove(oldest)
            board.remove(f"{oldest}/senders")

    def _sent_by(self, board: Board, collective: Site) -> list[Finding]:
        if (name := self._names.get(collective.clock)) is None:
            return []
        posts = [unpack(line) for line in board.lines(name)]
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
