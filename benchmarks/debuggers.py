"""Ways to run a script and have it say which of its lines is at fault."""

from __future__ import annotations

import contextlib
import json
import re
import runpy
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from whynan import cli

SCRIPT = "train.py"
Answer = dict[str, Any] | None
"""A finding as in whynan's JSON report, or None where nothing was reported."""


def plain() -> Answer:
    runpy.run_path(SCRIPT, run_name="__main__")
    return None


def whynan_run() -> Answer:
    cli.main(["run", "--json", "report.json", SCRIPT])
    return next(iter(json.loads(Path("report.json").read_text())["findings"]), None)


def detect_anomaly() -> Answer:
    """The forward line that it prints, or else the line of the exception."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        failure = _failure_under(torch.autograd.detect_anomaly())
    traces = [str(warning.message) for warning in caught if "forward call" in str(warning.message)]
    return None if failure is None else _innermost_line(traces[0] if traces else failure)


def first_nan() -> Answer:
    return _first(torch.isnan)


def first_nan_or_inf() -> Answer:
    return _first(lambda tensor: ~tensor.isfinite())


def _first(is_bad: Callable[[torch.Tensor], torch.Tensor]) -> Answer:
    class StopAtFirst(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            for leaf in [] if "empty" in func.name() else tree_leaves(result):
                if isinstance(leaf, torch.Tensor) and not leaf.is_meta and is_bad(leaf).any():
                    raise FloatingPointError(func)
            return result

    failure = _failure_under(StopAtFirst())
    return None if failure is None else _innermost_line(failure)


def _failure_under(context: contextlib.AbstractContextManager[Any]) -> str | None:
    try:
        with context:
            plain()
    except Exception:
        return traceback.format_exc()
    return None


def _innermost_line(trace: str) -> Answer:
    lines = re.findall(rf'File "(?:[^"]*/)?{re.escape(SCRIPT)}", line (\d+)', trace)
    return {"origin": {"file": SCRIPT, "line": int(lines[-1])} if lines else None}


DEBUGGERS: dict[str, Callable[[], Answer]] = {
    "whynan": whynan_run,
    "detect_anomaly": detect_anomaly,
    "first NaN": first_nan,
    "first NaN or Inf": first_nan_or_inf,
}
