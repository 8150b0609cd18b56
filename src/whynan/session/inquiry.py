"""Tracing a stretch of a program and collecting findings, without printing or raising."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import TracebackType
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor

from whynan.diagnosis.divergence import reconsider
from whynan.diagnosis.explain_origin import account_for
from whynan.diagnosis.inplace import explain_overwrite
from whynan.diagnosis.link_symptom import finding_for, symptom_of
from whynan.diagnosis.wording import origin_at
from whynan.distributed.provenance import Deliveries
from whynan.distributed.store import own_rank
from whynan.errors import NonFiniteError
from whynan.graph.calls import Call
from whynan.results.finding import Finding, SymptomKind
from whynan.session.remedies import Remedies
from whynan.session.settings import Settings
from whynan.tracing import hooks
from whynan.tracing.alarms import Alarm
from whynan.tracing.exceptions import alarm_behind
from whynan.tracing.hooks import anomaly
from whynan.tracing.hooks.weights import check_models, check_suspects
from whynan.tracing.origins import Flow, OriginKind
from whynan.tracing.tracer import Options, Tracer

if TYPE_CHECKING:
    from whynan.results.history import History


class Inquiry:
    """Traces the thread that enters it, and the threads and DataLoader workers which that one starts.

    `known` names tensors that exist already. `on_findings` gets the findings of each new symptom and
    whether it stops a run; for one that does, it may raise.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        step: int = 0,
        known: Mapping[str, Tensor] | None = None,
        history: Callable[[], History] | None = None,
        on_findings: Callable[[list[Finding], bool], None] | None = None,
        on_note: Callable[[str], None] | None = None,
        on_collective: Callable[[], None] | None = None,
        remedies: Remedies | None = None,
    ) -> None:
        self.settings = settings or Settings()
        self.notes: list[str] = []
        """What whynan changed or could not do."""
        self.behind_exception: list[Finding] = []
        """The findings that explain the exception which ended the inquiry, if any do."""
        self._step = step
        self._known = known
        self._history = history
        self._on_findings = on_findings
        self._on_note = on_note
        self._on_collective = on_collective
        self._deliveries = Deliveries(self._diagnose_sent)
        self._remedies = remedies or Remedies(self.settings.capsule)
        self._stopping: dict[object, Finding] = {}
        self._passing: dict[object, Finding] = {}
        self._diagnosed: dict[tuple[object, bool], Finding] = {}
        self._sent: dict[object, Finding] = {}

    @property
    def findings(self) -> list[Finding]:
        """One per distinct origin, those of symptoms that stop a run first."""
        return [*self._stopping.values(), *self._passing.values()]

    def __enter__(self) -> Self:
        settings = self.settings
        options = Options(
            account_for,
            settings.evidence_budget,
            tuple(settings.user_code),
            settings.whole_program,
            self._remedies.keep,
        )
        self._tracer = Tracer(options, self._on_alarm, self.note, self._step, self._known)
        self._tracer.on_collective = self._announce
        with contextlib.ExitStack() as stack:
            stack.callback(self._tracer.close)
            stack.enter_context(hooks.installed())
            self._mode = stack.enter_context(self._tracer.on_this_thread())
            if torch.is_anomaly_enabled():
                self.note(anomaly.NOTE)
            self._leave = stack.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._leave:
            if error is None:
                check_suspects(self._mode)
                check_models(self._mode)
            elif isinstance(error, Exception) and not isinstance(error, NonFiniteError):
                with self._tracer.guarded("look behind an exception"):
                    self._tracer.sound(alarm_behind(self._mode, error))

    def check(self, tensor: Tensor, kind: SymptomKind, subject: str) -> None:
        """Treat bad values in `tensor` as a symptom that stops the run."""
        self._tracer.check(self._mode, tensor, kind, subject)

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)
            if self._on_note:
                self._on_note(message)

    def _on_alarm(self, alarm: Alarm) -> None:
        findings: list[Finding] = []
        with self._tracer.guarded("explain a finding"):
            findings = self._explain(alarm)
        findings = findings or [Finding(headline=alarm.text, explanation="whynan could not work out why.")]
        for finding in findings:
            if alarm.stops:
                self._passing.pop(finding.key, None)
                self._stopping.setdefault(finding.key, finding)
            elif finding.key not in self._stopping:
                self._passing.setdefault(finding.key, finding)
        if alarm.kind == "exception":
            self.behind_exception = findings
        elif self._on_findings:
            self._on_findings(findings, alarm.stops)

    def _explain(self, alarm: Alarm) -> list[Finding]:
        if alarm.overwrite:
            finding = replace(explain_overwrite(alarm.overwrite), symptom=symptom_of(alarm), rank=own_rank())
            return [self._remedies.add(finding, None, None, self._tracer)]
        findings = []
        for flow in alarm.flows:
            finding, origin = self._diagnose(alarm, flow), flow.origin
            is_received = origin.kind is OriginKind.RECEIVED
            findings += self._deliveries.trace_back(finding, origin.site) if is_received else [finding]
        findings = list({finding.key: finding for finding in reversed(findings)}.values())[::-1]
        with self._tracer.guarded("join the edits of several origins"):
            return self._remedies.together(findings, alarm, self._tracer)
        return findings

    def _diagnose(self, alarm: Alarm, flow: Flow) -> Finding:
        """The finding for one flow. A run that goes on may meet the same one at every step."""
        origin = flow.origin
        key = ((origin.key, flow.site.key if origin.kind is OriginKind.MASK else None), alarm.stops)
        if key in self._diagnosed:
            return replace(self._diagnosed[key], symptom=symptom_of(alarm))
        finding, history = self._account_for(alarm, flow)
        finding = self._diagnosed[key] = self._remedies.add(finding, origin, history, self._tracer)
        return finding

    def _account_for(self, alarm: Alarm, flow: Flow) -> tuple[Finding, History | None]:
        origin = flow.origin
        account = Finding(headline=f"{origin.value} was made here", origin=origin_at(origin.site))
        with self._tracer.guarded("work out the cause"):
            account = self._tracer.archive.account(origin)
        finding = finding_for(alarm, flow, account)
        history = None
        if self._history is not None:
            with self._tracer.guarded("look for a divergence"):
                finding = reconsider(finding, history := self._history())
        return replace(finding, rank=None if origin.kind is OriginKind.RECEIVED else own_rank()), history

    def _announce(self, call: Call, sent: list[Flow]) -> None:
        if self._on_collective:
            self._on_collective()
        self._deliveries.announce(call, sent)

    def _diagnose_sent(self, flow: Flow) -> Finding:
        """What is sent may be harmless and come at every step, so each origin's remedies are made once."""
        finding, history = self._account_for(Alarm("escape", "it was sent to other ranks", flow.site), flow)
        if self._tracer.scaling.active:
            return finding
        if (remedied := self._sent.get(finding.key)) is None:
            remedied = self._sent[finding.key] = self._remedies.add(
                finding, flow.origin, history, self._tracer
            )
        return replace(finding, fix=remedied.fix, capsule=remedied.capsule)
