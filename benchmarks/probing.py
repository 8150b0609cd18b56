"""How often `probe` and two kinds of sampling find a latent NaN: python benchmarks/probing.py [FILES...]

Each has the same seconds for each function. A hit counts only if a plain call fails on it, within the ranges.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from latent_cases import FOLDER, fails, read_latent
from torch import Tensor

import whynan

Draw = Callable[[Tensor, float, float], Tensor]


def uniform(like: Tensor, low: float, high: float) -> Tensor:
    if like.is_floating_point():
        return torch.empty(like.shape, dtype=torch.float64).uniform_(low, high)
    return torch.randint(int(low), int(high) + 1, like.shape)


def boundary(like: Tensor, low: float, high: float) -> Tensor:
    """Return the ends, 0, 1 and -1: one for the whole tensor, one for each element, or a few among others."""
    values = torch.tensor(
        [each for each in (low, high, 0, 1, -1) if low <= each <= high], dtype=torch.float64
    )
    way = int(torch.randint(3, ()))
    picked = values[torch.randint(len(values), like.shape if way else ())].expand(like.shape)
    return picked if way < 2 else torch.where(torch.rand(like.shape) < 0.2, picked, uniform(like, low, high))


def sample(case: SimpleNamespace, example: Any, draw: Draw, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        inputs = [
            draw(x, *limits).to(x.dtype).clone().requires_grad_(x.requires_grad) if limits else x
            for x, limits in zip(example, case.RANGES, strict=True)
        ]
        if fails(case.fragile, inputs):
            return True
    return False


def probe(function: Any, example: Any, ranges: Any, **options: Any) -> whynan.NonFiniteError | None:
    try:
        whynan.probe(function, example, ranges=ranges, **options)
    except whynan.NonFiniteError as error:
        return error
    return None


def is_within(inputs: Any, example: Any, ranges: Any) -> bool:
    return all(
        ((limits[0] <= x) & (x <= limits[1])).all() if limits else torch.equal(x, before)
        for x, before, limits in zip(inputs, example, ranges, strict=True)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("files", nargs="*", type=Path, default=sorted(FOLDER.glob("*.py")))
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only-probe", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    totals: Counter[tuple[str, str]] = Counter()
    seconds: dict[str, list[float]] = {"fragile": [], "sound": []}
    for case in map(read_latent, options.files):
        torch.manual_seed(options.seed)
        example, errors = case.example(), {}
        for twin, taken in seconds.items():
            began = time.monotonic()
            errors[twin] = probe(
                getattr(case, twin), example, case.RANGES, seconds=options.seconds, seed=options.seed
            )
            taken.append(time.monotonic() - began)
        error = errors["fragile"]
        is_found = bool(
            error and is_within(error.inputs, example, case.RANGES) and fails(case.fragile, error.inputs)
        )
        row = {
            "functions": True,
            "probe": is_found,
            "right line": is_found and getattr(error.finding.origin, "line", None) in case.origins,
            "edit": is_found and any(each.fix and each.fix.edits for each in error.findings),
            "alarm on the twin": bool(errors["sound"]),
        }
        for draw in () if options.only_probe else (uniform, boundary):
            row[draw.__name__] = sample(case, example, draw, options.seconds)
        print(f"{case.name}: {', '.join(name for name in list(row)[1:] if row[name])}", flush=True)
        totals.update({(case.name.partition("_")[0], name): int(held) for name, held in row.items()})
    for kind in dict.fromkeys(kind for kind, _ in totals):
        print(
            f"{kind}: " + ", ".join(f"{name} {count}" for (of, name), count in totals.items() if of == kind)
        )
    for twin, taken in seconds.items():
        print(f"seconds for a {twin} function: median {statistics.median(taken):.1f}, most {max(taken):.1f}")


if __name__ == "__main__":
    main()
