"""Turning a traced symptom into findings: diagnosis, then divergence, then edits and a capsule."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import replace

from whynan.diagnosis.divergence import explain_overflow_error, reconsider
from whynan.diagnosis.explain_origin import earlier_infinity, explain_origin
from whynan.diagnosis.factorizations import explain_factorization
from whynan.diagnosis.inplace import explain_overwrite
from whynan.diagnosis.link_symptom import as_a_consequence, link_symptom
from whynan.diagnosis.optimizer import explain_update
from whynan.diagnosis.upstream.elements import ResultElement
from whynan.diagnosis.wording import origin_at
from whynan.distributed.provenance import CollectiveProvenance
from whynan.distributed.store import own_rank
from whynan.graph.calls import Call
from whynan.results.finding import Finding, Symptom, distinct
from whynan.results.history import History
from whynan.session.remedies import Remedies
from whynan.symptoms.traced import TracedSymptom
from whynan.torch_internals.dispatch import plain_torch
from whynan.tracing.origins import Flow, OriginKind
from whynan.tracing.tracer import Tracer


class Explainer:
    """Each stage is contained by itself, so that a bug in a later one leaves what the earlier ones found."""

    def __init__(
        self, tracer: Tracer, history: Callable[[], History], remedies: Remedies, handled: Container[object]
    ) -> None:
        """`handled` has the keys of the findings that the program has dealt with."""
        self._handled = handled
        self._tracer = tracer
        self._history = history
        self._remedies = remedies
        self._provenance = CollectiveProvenance()
        self._explained: dict[tuple[object, ...], Finding] = {}
        """A run that goes on may meet the same origin at every step, so each is explained once."""
        self._sent: dict[object, Finding] = {}

    def explain(self, traced: TracedSymptom) -> list[Finding]:
        """Return a finding for each independent origin of a symptom, earliest first.

        There is at least one, except for an OverflowError that has nothing to do with the loss.
        """
        if traced.python_overflow:
            return self._behind_python_overflow(traced.python_overflow)
        findings: list[Finding] = []
        with self._tracer.own_work("explain a finding"):
            findings = self._findings(traced)
            with self._tracer.own_work("join the edits of several origins"):
                findings = self._remedies.combine(findings, traced, self._tracer)
        unknown = Finding(headline=traced.seen.text, explanation="whynan could not work out why.")
        return findings or [replace(unknown, symptom=traced.seen)]

    def announce(self, call: Call, sent: list[Flow], *, with_remedies: bool) -> None:
        """Before a collective, post for the other ranks the findings of the bad values that go into it."""

        def explain_sent(flow: Flow) -> Finding:
            traced = TracedSymptom(Symptom("escape", "it was sent to other ranks"), flow.site)
            finding, history = self._diagnose(traced, flow)
            if not with_remedies:
                return finding
            if finding.key not in self._sent:  # It may be harmless, and be sent at every step.
                self._sent[finding.key] = self._remedies.add(finding, flow.origin, history, self._tracer)
            return replace(finding, fix=self._sent[finding.key].fix, capsule=self._sent[finding.key].capsule)

        self._provenance.announce(call, sent, explain_sent)

    def _behind_python_overflow(self, error: OverflowError) -> list[Finding]:
        findings = []
        with self._tracer.own_work("look behind an OverflowError"), plain_torch():
            history = self._history()
            if finding := explain_overflow_error(error, history, self._tracer.user_code.packages):
                findings = [
                    self._remedies.add(replace(finding, rank=own_rank()), None, history, self._tracer)
                ]
        return findings

    def _findings(self, traced: TracedSymptom) -> list[Finding]:
        if traced.overwrite:
            finding = replace(explain_overwrite(traced.overwrite), symptom=traced.symptom, rank=own_rank())
            return [self._remedies.add(finding, None, None, self._tracer)]
        if call := traced.factorization:
            with plain_torch():
                finding = replace(explain_factorization(call), symptom=traced.symptom, rank=own_rank())
            return [self._remedies.add_for_call(finding, call, self._tracer)]
        findings = []
        for flow in traced.flows:
            finding, origin = self._finding(traced, flow), flow.origin
            is_received = origin.kind is OriginKind.RECEIVED
            findings += self._provenance.trace_back(finding, origin.site) if is_received else [finding]
        return distinct(findings)

    def _finding(self, traced: TracedSymptom, flow: Flow) -> Finding:
        origin = flow.origin
        # One mask can do harm in several places, and each is a fault of its own.
        key = (origin.key, flow.site.key if origin.kind is OriginKind.MASK else None, traced.is_fatal)
        earlier = self._explained.get(key)
        if earlier and earlier.key in self._handled and earlier.step != origin.site.step:
            # The program handled the earlier one, so this may be the one to report. Its edit is the same.
            fresh = self._diagnose(traced, flow)[0]
            if fresh.key == earlier.key:
                self._explained[key] = replace(fresh, fix=earlier.fix, capsule=earlier.capsule)
        if earlier is None:
            finding, history = self._diagnose(traced, flow)
            with self._tracer.own_work("look for an earlier infinity"), plain_torch():
                if behind := earlier_infinity(origin, self._tracer.surroundings()):
                    finding, origin = self._as_a_consequence(finding, flow, *behind), behind[0].origin
                    finding = reconsider(finding, history) if history else finding
            self._explained[key] = self._remedies.add(finding, origin, history, self._tracer, flow)
        return replace(self._explained[key], symptom=traced.symptom)

    def _as_a_consequence(
        self, later: Finding, flow: Flow, infinity: Flow, absorber: ResultElement
    ) -> Finding:
        self._tracer.evidence.complete(infinity.origin)
        earlier = explain_origin(infinity.origin, self._tracer.surroundings())
        return replace(as_a_consequence(earlier, infinity, absorber, later, flow), rank=later.rank)

    def _diagnose(self, traced: TracedSymptom, flow: Flow) -> tuple[Finding, History | None]:
        origin, history = flow.origin, None
        finding = Finding(headline=f"{origin.value} was made here", origin=origin_at(origin.site))
        with self._tracer.own_work("work out the cause"), plain_torch():
            self._tracer.evidence.complete(origin)
            finding = explain_origin(origin, self._tracer.surroundings())
            if traced.updated and origin.phase == "optimizer" and flow is traced.flows[0]:
                finding = explain_update(finding, traced.updated) or finding
        finding = link_symptom(finding, traced, flow)
        with self._tracer.own_work("look for a divergence"):
            finding = reconsider(finding, history := self._history())
        return replace(finding, rank=None if origin.kind is OriginKind.RECEIVED else own_rank()), history
