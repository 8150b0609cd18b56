"""The user's line that is running now."""

from __future__ import annotations

import traceback
from collections.abc import Sequence

from whynan.results.finding import Place


def user_place(user_code: Sequence[str]) -> Place | None:
    for frame in reversed(traceback.extract_stack()):
        if "site-packages" not in frame.filename and "/whynan/" not in frame.filename:
            return Place(file=frame.filename, line=frame.lineno or 0, source=frame.line or "")
    return None
