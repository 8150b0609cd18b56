"""The warning that a float16 value is close to overflowing."""

from __future__ import annotations

from whynan.recording.log import Key, Row
from whynan.reports.figures import figure
from whynan.results.history import Alert, spoken

HALF_MAX = 65504.0
SHORT_HEADROOM = 4.0
"""The factor below `HALF_MAX` from which a value brings the warning."""


def headroom(row: Row, half: dict[Key, float]) -> Alert | None:
    """Return a warning if one of these float16 magnitudes is close to the largest that float16 holds."""
    # A value at the very limit is a mask, or has been clamped there on purpose.
    close = [(value, key) for key, value in half.items() if 1 / SHORT_HEADROOM < value / HALF_MAX < 0.98]
    if not close:
        return None
    value, (quantity, layer) = max(close, key=lambda pair: pair[0])
    subject = f"the {quantity}" if layer is None else f"the {quantity} at or just after {spoken(layer)}"
    text = (
        f"float16 headroom is short at step {row.step}: {subject} has reached {figure(value)}, and "
        f"float16 ends at 65,504. Compute it in bfloat16 or float32, or scale it down."
    )
    return Alert(kind="headroom", step=row.step, text=text)
