"""Judging each healthy step for a spike, reporting one, and agreeing between ranks to skip it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch.optim import Optimizer

from whynan.recording.recorder import Reading
from whynan.recording.spikes import Leap, SpikeDetector
from whynan.session.session import Session
from whynan.watching.spikes import explain_spike
from whynan.watching.step import MicroBatch
from whynan.weak_maps import WeakMap


class SpikeCheck:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._detectors: WeakMap[Optimizer, SpikeDetector] = WeakMap()

    def judge(self, optimizer: Optimizer, reading: Reading) -> Leap | None:
        """Return the leap of an update whose loss and gradients are finite, if it has one."""
        if (detector := self._detectors.get(optimizer)) is None:
            detector = self._detectors[optimizer] = SpikeDetector()
        return detector.judge(reading.loss, reading.gradient_norm)

    def report(self, leap: Leap, micro_batches: Sequence[MicroBatch], *, was_skipped: bool) -> None:
        session = self._session
        norms, usual = session.recorder.gradients_by_layer()
        spike = explain_spike(
            leap,
            step=session.steps.finished,
            micro_batches=micro_batches,
            gradient_norms=norms,
            usual_gradient_norms=usual,
        )
        session.add_spike(replace(spike, earlier_steps=session.steps.earlier, was_skipped=was_skipped))
