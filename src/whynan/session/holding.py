"""Which symptoms of a traced program are held back, and which of its events settle them."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from whynan.events.listener import Backward, Listener, Update
from whynan.graph.sites import Site, library_of, place_of
from whynan.models import parameters_of
from whynan.results.finding import Finding
from whynan.session.handling import Where
from whynan.session.session import Session
from whynan.symptoms import policy
from whynan.symptoms.detector import SymptomDetector
from whynan.symptoms.python_tests import fate_of, has_a_test_around
from whynan.symptoms.traced import TracedSymptom
from whynan.torch_internals.autograd import leaves_behind
from whynan.tracing.observer import Observer
from whynan.tracing.origins import Flow
from whynan.tracing.thread import traced_thread
from whynan.tracing.tracer import Tracer, tick


class Holding(Listener, Observer):
    """Passes a traced block's symptoms to its session's `Handling`. It subscribes after the detector."""

    def __init__(self, session: Session, tracer: Tracer, detector: SymptomDetector) -> None:
        self._session, self._handling = session, session.handling
        self._tracer, self._detector = tracer, detector
        self._has_optimizer = False
        self._last_bad_pass: Site | None = None
        self._tested: dict[object, tuple[Sequence[Finding], set[tuple[object, ...]]]] = {}
        """For each value that was tested outside a backward pass: its findings, and the sites on its path."""
        detector.passes_on_to = self

    def hears_this_thread(self) -> bool:
        return self._detector.hears_this_thread()

    def holds(self, findings: Sequence[Finding], traced: TracedSymptom) -> bool:
        """Hold a symptom back and return True, unless it is to be acted on now."""
        origins, kind, is_held = [flow.origin for flow in traced.flows], traced.seen.kind, False
        with self._tracer.own_work("see whether the program handles a value"):
            if kind in ("loss", "gradient") and self._may_be_discarded(traced):
                self._last_bad_pass, is_held = traced.site, True
                self._handling.hold(_where(traced.site), findings, origins, is_backward=True)
            elif kind in ("test", "escape"):
                is_held = self._holds_a_read(findings, traced)
        return is_held

    def _may_be_discarded(self, traced: TracedSymptom) -> bool:
        if traced.is_at_update or not traced.is_fatal:
            return False
        if traced.seen.kind == "gradient" and self._has_optimizer:
            return True
        if traced.seen.kind == "loss" and traced.accumulates and self._trains(traced.roots):
            return all(map(_is_only_scaled, traced.flows))
        return has_a_test_around(sys._getframe(), self._tracer.user_code)

    def _trains(self, roots: Sequence[Tensor]) -> bool:
        return self._has_optimizer or any(isinstance(leaf, nn.Parameter) for leaf in leaves_behind(roots))

    def _holds_a_read(self, findings: Sequence[Finding], traced: TracedSymptom) -> bool:
        origins, place = (
            [flow.origin for flow in traced.flows],
            library_of(traced.site) or place_of(traced.site),
        )
        if place is None:
            return False
        fate, is_known = fate_of(place), self._handling.holds(origins)
        is_tested = traced.seen.kind == "test" or fate.is_tested
        if not (is_tested or is_known or all(each.key in self._handling.tested for each in origins)):
            return False
        if not is_known and traced.with_grad:  # A line search tries its losses without gradients.
            path = {hop.site.key for flow in traced.flows for hop in flow.hops()}
            self._tested[findings[0].key] = (findings, path)
        steers = is_tested and fate.steers
        self._handling.hold(_where(traced.site), findings, origins, is_tested=is_tested, steers=steers)
        return True

    def on_test(self, flows: Sequence[Flow]) -> None:
        self._handling.tested.update(flow.origin.key for flow in flows)

    def on_sound_read(self, site: Site) -> None:
        if self._handling.open:
            self._handling.after_sound_read(_where(site))

    def optimizer_created(self, optimizer: Optimizer) -> None:
        self._has_optimizer = True

    def before_backward(self, backward: Backward) -> None:
        """If a value that was tested earlier turns out to be the loss, the loop has dropped a step for it."""
        if not (self._tested and backward.accumulates) or backward.is_nested:
            return
        tested, self._tested, dropped = self._tested, {}, list[Finding]()
        with self._tracer.own_work("see whether a step was dropped"):
            loss = self._sites_of_the_loss(backward) if self._trains(backward.roots) else set()
            dropped = [each for findings, path in tested.values() if path & loss for each in findings]
        self._session.add_unhandled(dropped)

    def _sites_of_the_loss(self, backward: Backward) -> set[object]:
        """Return the keys of the ops that made the loss, and of those that made its one-element terms."""
        keys, waiting = set[object](), [(loss.data, tick()) for loss in backward.losses]
        seen = set()
        while waiting:
            tensor, before = waiting.pop()
            for call in self._tracer.tape.ancestors([tensor], before)[-1:]:
                if call.site.clock not in seen:
                    seen.add(call.site.clock)
                    keys.add(call.site.key)
                    waiting += [(each, call.site.clock) for each in call.inputs() if each.numel() == 1]
        return keys

    def after_backward(self, backward: Backward) -> None:
        traced = (thread := traced_thread()) and thread.passes.get(backward)
        if traced and self._handling.open and traced.site is not self._last_bad_pass:
            self._handling.after_sound_pass(_where(traced.site))

    def allows(self, update: Update) -> bool:
        """Stop before a held gradient reaches the weights. Another's optimizer may test for that itself."""
        self._has_optimizer = True
        if self._handling.open and update.scaler is None and policy.is_torchs(update.optimizer):
            self._detector.check_gradients(parameters_of(update.optimizer))
        return True

    def after_update(self, update: Update) -> None:
        if self._handling.open and not update.is_vetoed:
            self._handling.recover()


def _where(site: Site) -> Where:
    place = library_of(site) or place_of(site)
    return (place.file, place.line) if place else ("", 0)


def _is_only_scaled(flow: Flow) -> bool:
    """Return whether a loss overflowed only when it was multiplied, as by a loss scale."""
    evidence = flow.origin.evidence
    is_a_product = evidence is not None and evidence.call.op.name == "mul" and not flow.origin.masks
    return is_a_product and flow.previous is None
