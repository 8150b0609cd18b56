"""The tracer: the state that all traced threads share, and the raising of alarms."""

from __future__ import annotations

import contextlib
import itertools
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from whynan.frames import UserCode
from whynan.graph.calls import Call, detached
from whynan.graph.sites import Site
from whynan.ops.traits import pseudo_op
from whynan.results.finding import SymptomKind
from whynan.torch_internals.dispatch import innermost_mode, plain_torch, untraced
from whynan.torch_internals.tensors import outside_transforms
from whynan.tracing import births
from whynan.tracing.alarms import Alarm, Overwrite
from whynan.tracing.archive import Archive, Explain, Keep
from whynan.tracing.attribution import uncovered
from whynan.tracing.batches import Batches
from whynan.tracing.labels import LabelStore, distinct
from whynan.tracing.mode import TracingMode
from whynan.tracing.names import Names
from whynan.tracing.origins import Flow, OriginKind
from whynan.tracing.round_trips import MAX_ESCAPES, Escape
from whynan.tracing.tape import Tape
from whynan.values import all_finite, bad_mask, floats, worst_value

MAX_CONTACTS = 6
_clock = itertools.count(1)


@dataclass(frozen=True)
class Options:
    """All that a tracer needs. It is sent to DataLoader workers, so it must pickle."""

    explain: Explain
    budget: int
    user_code: tuple[str, ...] = ()
    sees_everything: bool = False
    """Whether tracing began before the program made its first tensor."""
    keep: Keep | None = None


@dataclass
class Scaling:
    """A GradScaler's dealings with the current step."""

    active: bool = False
    flows: list[Flow] = field(default_factory=list)
    skips: int = 0


class Tracer:
    def __init__(
        self,
        options: Options,
        on_alarm: Callable[[Alarm], None],
        on_note: Callable[[str], None],
        step: int = 0,
        known: Mapping[str, Tensor] | None = None,
    ) -> None:
        """`on_alarm` may raise for an alarm that stops; `known` names tensors that exist already."""
        outer: TracingMode | None = innermost_mode()
        self.options = options
        self.on_alarm = on_alarm
        self.on_note = on_note
        self.on_collective: Callable[[Call, list[Flow]], None] = lambda call, sent: None
        """Is told of each collective before it is issued, and of the flows that this rank puts into it."""
        self.sees_everything = options.sees_everything
        self.user_code = UserCode(options.user_code)
        self.labels: LabelStore = outer.tracer.labels if outer else LabelStore()
        self.tape = Tape(options.budget // 2)
        self.archive = Archive(self.tape, self.labels, options.budget // 2, options.explain, options.keep)
        self.batches = Batches(self.tape)
        self.names = Names(self.user_code, known or {})
        self.scaling = Scaling()
        self.tick = _clock.__next__
        self.step = step
        self.closed = False
        self.bad_results = 0
        """Counts results that may be harmful, so that checks can be skipped while it stands still."""
        self.weights_checked_at = 0
        self.suspects: dict[int, Tensor] = {}
        """Parameters that bad values were written to. An initializer may still clamp them away."""
        self.escaped: deque[Escape] = deque(maxlen=MAX_ESCAPES)
        self.overwrite: Overwrite | None = None
        self.contacts: deque[Call] = deque(maxlen=MAX_CONTACTS)
        self._faults: set[str] = set()

    @contextlib.contextmanager
    def on_this_thread(self) -> Iterator[TracingMode]:
        """Trace the current thread. A tracer that was on it waits meanwhile."""
        outer, mode = innermost_mode(), TracingMode(self)
        if outer is not None:
            outer.nodes.tag_newest()
            outer.remove()
            mode.scope, mode.backward = outer.scope, outer.backward
        mode.push()
        try:
            yield mode
        finally:
            mode.remove()
            mode.nodes.tag_newest()
            if outer is not None and not outer.tracer.closed:
                outer.push()

    def close(self) -> None:
        self.closed = True
        self.tape.trim(0)
        self.suspects.clear()
        self.escaped.clear()
        self.contacts.clear()

    @contextlib.contextmanager
    def guarded(self, task: str) -> Iterator[None]:
        """Do whynan's own work, unseen by the tracer, and let no fault in it reach the user's program."""
        try:
            with untraced(), outside_transforms():
                yield
        except Exception as error:
            self.note_fault(task, error)

    def note_fault(self, task: str, error: Exception) -> None:
        if task not in self._faults:
            self._faults.add(task)
            last = traceback.extract_tb(error.__traceback__)[-1]
            detail = f"{type(error).__name__}: {str(error)[:200]}, in {last.name}, line {last.lineno}"
            self.on_note(f"could not {task} ({detail}); the run goes on, but a finding may be missed")

    def known_flows(self, tensor: Tensor) -> list[Flow]:
        """The flows that are in a tensor now. It is read only if it has labels."""
        values = floats(tensor)
        if values is None or self.labels.label_of(values) is None or all_finite([values]):
            return []
        return [flow for flow, _ in self.labels.shares(values.data, values.data)]

    def flows_in(self, mode: TracingMode, tensor: Tensor, site: Site) -> list[Flow]:
        """The flows in a tensor, with one for any bad values that came unseen."""
        if (values := floats(tensor)) is None or all_finite([values]):
            return []
        values = values.data
        shares = self.labels.shares(values, values)
        if (unknown := uncovered(bad_mask(values), shares)) is not None:
            shares.append((births.unseen(mode, Call(site, (), {}, None), values, values, unknown), unknown))
            self.labels.label(values, shares)
        return [flow for flow, _ in shares]

    def check(self, mode: TracingMode, tensor: Tensor, kind: SymptomKind, subject: str) -> None:
        """Raise an alarm that stops the run if `tensor` has bad values."""
        alarm = None
        with self.guarded(f"check {subject}"):
            site = mode.site(pseudo_op(kind), sys._getframe())
            if flows := self.flows_in(mode, tensor, site):
                alarm = Alarm(kind, describe(subject, tensor), site, blamed(flows))
        self.sound(alarm)

    def sound(self, alarm: Alarm | None) -> None:
        if alarm is not None:
            with plain_torch():
                self.on_alarm(alarm)

    def remark(self, kind: SymptomKind, text: str, flows: list[Flow], site: Site) -> None:
        """Raise an alarm that lets the run go on."""
        if flows:
            self.sound(Alarm(kind, text, site, blamed(flows), stops=False))

    def escape(self, tensor: Tensor, text: str | None, site: Site) -> None:
        """Note that values are leaving torch. `text` has a place for the value; None is no symptom."""
        if flows := self.known_flows(tensor):
            self.note_contact(Call(site._replace(op=pseudo_op("escape")), (tensor,), {}, None))
        if text and (flows := [flow for flow in flows if flow.is_computed]):
            values = floats(tensor).data  # type: ignore[union-attr]
            value, count = worst_value(values), int(bad_mask(values).count_nonzero())
            self.escaped.append(Escape(flows[0]._replace(value=value), site, tuple(values.shape), count))
            self.remark("escape", text.format(value), flows, site)

    def suspect(self, parameters: Iterable[Tensor]) -> None:
        self.suspects.update((id(parameter), parameter) for parameter in parameters)

    def note_contact(self, call: Call) -> None:
        """Remember a call that may have read bad values, in case an exception follows."""
        self.contacts.append(Call(call.site, detached(call.args), {}, None))


def blamed(flows: list[Flow]) -> tuple[Flow, ...]:
    """The flows to report, earliest first. Decoys count only where there is nothing else."""
    flows = distinct(flows)
    unseen = [
        flow for flow in flows if flow.origin.kind is OriginKind.UNSEEN
    ]  # more of them tell nothing new
    real = [flow for flow in flows if not flow.origin.is_low_priority and flow not in unseen[1:]]
    return tuple(real or [flow for flow in flows if flow.origin.kind is OriginKind.RECEIVED][:1] or flows[:1])


def describe(subject: str, tensor: Tensor) -> str:
    """A clause such as "the gradient of w is NaN in 3 of 8 elements"."""
    values = floats(tensor)
    assert values is not None
    count, total = int(bad_mask(values.data).count_nonzero()), values.numel()
    extent = "" if count == total else f" in {count:,} of {total:,} elements"
    return f"{subject} is {worst_value(values.data)}{extent}"
