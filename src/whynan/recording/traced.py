"""Recording the history of a traced program, whose models and optimizers are not known beforehand."""

from __future__ import annotations

from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from whynan.events.listener import Backward, Listener, Update
from whynan.recording.by_hand import RecordingByHand
from whynan.recording.recorder import Recorder
from whynan.tracing.thread import traced_thread
from whynan.tracing.tracer import Tracer

_TASK = "record the history"


class TracedRecording(Listener):
    """Passes the events of one tracer's threads to a recorder."""

    def __init__(self, recorder: Recorder, tracer: Tracer) -> None:
        self._recorder = recorder
        self._tracer = tracer
        self._by_hand: RecordingByHand | None = RecordingByHand(recorder.make_fallback())
        """It is dropped as soon as the program turns out to have an optimizer."""
        self._lock = recorder.lock

    def hears_this_thread(self) -> bool:
        thread = traced_thread()
        return thread is not None and thread.tracer.is_within(self._tracer)

    def optimizer_created(self, optimizer: Optimizer) -> None:
        self._by_hand = None
        with self._lock, self._tracer.own_work(_TASK):
            self._recorder.note_creation(optimizer)

    def optimizer_loaded(self, optimizer: Optimizer) -> None:
        with self._lock, self._tracer.own_work(_TASK):
            self._recorder.note_resume(optimizer)

    def before_backward(self, backward: Backward) -> None:
        if not backward.is_nested:
            with self._lock, self._tracer.own_work(_TASK):
                self._recorder.before_backward(backward)
                if (by_hand := self._by_hand) and backward.accumulates:
                    by_hand.before_backward(backward)

    def after_backward(self, backward: Backward) -> None:
        if (by_hand := self._by_hand) and backward.accumulates and not backward.is_nested:
            with self._lock, self._tracer.own_work(_TASK):
                by_hand.after_backward()

    def allows(self, update: Update) -> bool:
        self._by_hand = None
        with self._lock, self._tracer.own_work(_TASK):
            if not self._recorder.has_read(update):
                self._recorder.read(update)
        return True

    def after_update(self, update: Update) -> None:
        with self._lock, self._tracer.own_work(_TASK):
            self._recorder.after_update(update)

    def scaler_updated(self, scaler: GradScaler) -> None:
        self._recorder.forget()
