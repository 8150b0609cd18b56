"""Does tracing change what torch computes? Runs torch's own operator samples with and without it.

python benchmarks/opinfo.py [--sample N] [--device cuda]. Importing the samples freezes torch.backends,
so this needs a process of its own.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import itertools
import os
import random
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_utils import set_rng_seed
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import whynan
from whynan import faults

os.environ[faults.STRICT] = "1"

DTYPES = (torch.float32, torch.float16, torch.complex64)
WAYS = ("forward", "backward", "inference")
REPEATS = 10
UNDEFINED = ("empty", "new_empty", "resize_", "resize_as_")
"""These return memory that nothing has written."""


class EmptyMode(TorchDispatchMode):
    """Whatever differs under this too is forced by torch, which takes other formulas under any mode."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def tensors(structure: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(structure) if isinstance(leaf, torch.Tensor)]


def results(op: Any, sample: Any, way: str) -> list[torch.Tensor]:
    def fresh(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if way == "backward" else tensor.detach()

    torch.manual_seed(0)
    args, kwargs = tree_map_only(torch.Tensor, fresh, ((sample.input, *sample.args), sample.kwargs))
    with torch.inference_mode(way == "inference"):
        found = tensors(op(*args, **kwargs))
    outputs = [output for output in found if output.requires_grad]
    if way == "backward" and outputs:
        inputs = [tensor for tensor in tensors((args, kwargs)) if tensor.requires_grad]
        seeds = [torch.ones_like(output) for output in outputs]
        found += tensors(torch.autograd.grad(outputs, inputs, seeds, allow_unused=True))
    return [tensor.detach().to_dense().clone() for tensor in found]


def same(left: list[torch.Tensor], right: list[torch.Tensor], tolerance: float = 0) -> bool:
    try:
        torch.testing.assert_close(left, right, rtol=tolerance, atol=tolerance, equal_nan=True)
    except AssertionError:
        return False
    return True


def judge(op: Any, draw: Any, way: str) -> str:
    """`draw` makes the same sample anew each time, since some ops write to theirs."""
    try:
        plain = results(op, draw(), way)
    except Exception:
        return "unsupported"
    sample, session = draw(), whynan.trace(on_failure="warn")
    try:
        with contextlib.redirect_stderr(io.StringIO()), session:
            traced = results(op, sample, way)
    except (Exception, faults.InternalFault) as error:
        return f"FAILED: it raised {error!r:.150}"
    if session.findings and all(tensor.to(torch.complex128).isfinite().all() for tensor in plain):
        return f"FAILED: finite, but {session.findings[0].headline}"
    if op.name.startswith(UNDEFINED) or same(plain, traced):
        return "identical"
    with whynan.trace(on_failure="warn"):
        again = [results(op, draw(), way) for _ in range(REPEATS)]
    others = (results(op, draw(), way) for _ in range(REPEATS))
    if any(same(plain, each) for each in again) or not all(same(plain, each) for each in others):
        return "not repeatable"
    sample = draw()
    with EmptyMode():
        forced = results(op, sample, way)
    return "forced by torch" if same(forced, traced) and same(plain, traced, 1e-2) else "FAILED: it differs"


def verdicts(op: Any, device: str, most: int) -> Iterator[tuple[str, str]]:
    for dtype, way in itertools.product(DTYPES, WAYS):
        supported = op.supported_backward_dtypes(device) if way == "backward" else op.supported_dtypes(device)
        if dtype not in supported:
            continue

        def samples(dtype: torch.dtype = dtype, way: str = way) -> Iterator[Any]:
            set_rng_seed(0)
            return iter(op.sample_inputs(device, dtype, requires_grad=way == "backward", set_seed=False))

        count = sum(1 for _ in itertools.islice(samples(), 40))
        for at in random.Random(op.name).sample(range(count), min(most, count)):
            verdict = judge(op, lambda at=at: next(itertools.islice(samples(), at, None)), way)
            yield f"{str(dtype).removeprefix('torch.')} {way}", verdict


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these ops")
    parser.add_argument("--sample", type=int, metavar="N", help="add a seeded sample of N ops to those named")
    parser.add_argument("--inputs", type=int, default=4, help="inputs per op, dtype and way (default 4)")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    ops = [op for op in op_db if op.name in options.names] + random.Random(0).sample(
        op_db, options.sample or 0
    )
    tally: Counter[str] = Counter()
    for op in ops or op_db:
        found = list(verdicts(op, options.device, options.inputs))
        tally.update(verdict.partition(":")[0] for _, verdict in found)
        for verdict in dict.fromkeys(v for _, v in found if v not in ("identical", "unsupported")):
            ways = dict.fromkeys(way for way, own in found if own == verdict)
            print(f"{op.full_name} ({', '.join(ways)}): {verdict}", flush=True)
    counts = ", ".join(f"{count:,} {verdict}" for verdict, count in tally.most_common())
    print(f"torch {torch.__version__}, {len(ops or op_db)} ops: {counts}")
    return bool(tally["FAILED"] or not tally["identical"])


if __name__ == "__main__":
    sys.exit(main())
