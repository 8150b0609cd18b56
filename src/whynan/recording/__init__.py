"""Keeping a bounded record of a run's magnitudes, and warning when they grow toward an overflow."""

from whynan.recording.recorder import Reading, Recorder, Sink

__all__ = ["Reading", "Recorder", "Sink"]
