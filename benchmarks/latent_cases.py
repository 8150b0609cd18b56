"""The functions with a latent NaN in benchmarks/latent, and a plain check of an input, without whynan.

Each module has `fragile`, which is finite on `example()` and not on `witness()`; a `sound` twin; and
`RANGES`. `#@ origin` marks the lines that may be blamed. They are model-labelled.
"""

from __future__ import annotations

import runpy
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

FOLDER = Path(__file__).parent / "latent"


def read_latent(file: Path) -> SimpleNamespace:
    rows = file.read_text(encoding="utf-8").splitlines()
    origins = {number for number, row in enumerate(rows, 1) if "#@ origin" in row}
    return SimpleNamespace(**runpy.run_path(str(file)), name=file.stem, origins=origins)


def fails(function: Callable[..., Any], inputs: Sequence[Any]) -> bool:
    """Return whether the output, or the gradient of its sum by an input that requires one, is not finite."""
    inputs = [x.detach().clone().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in inputs]
    try:
        returned = function(*inputs)
        outputs = returned if isinstance(returned, tuple) else (returned,)
        total = sum(each.sum() for each in outputs)
        wanted = [x for x in inputs if torch.is_tensor(x) and x.requires_grad]
        gradients = torch.autograd.grad(total, wanted, allow_unused=True) if total.requires_grad else ()
    except torch.linalg.LinAlgError:
        return True
    return not all(each.isfinite().all() for each in (*outputs, *gradients) if each is not None)
