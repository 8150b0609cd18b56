"""repro.py: a capsule's slice as a script that needs only torch and safetensors."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator

from whynan.capsules.arguments import argument_source
from whynan.capsules.format import TENSORS, Capsule, Derivative, SavedArgument, SavedCall, Slice
from whynan.reports.text import inert

PREAMBLE = f"""
from pathlib import Path

import torch
from safetensors.torch import load_file

aten = torch.ops.aten
saved = load_file(Path(__file__).with_name("{TENSORS}"))"""


def render_script(capsule: Capsule, piece: Slice, saved: list[str]) -> str:
    """Return the text of repro.py. `saved` are the names in the capsule's file of tensors."""
    rows = [
        *_comment(capsule.finding.headline),
        *_comment(f"Seen on torch {capsule.torch_version}."),
        PREAMBLE,
    ]
    for name in saved:
        value = f'saved["{name}"]'
        rows.append(
            f"{name} = {f'torch.view_as_complex({value})' if name in piece.complex_tensors else value}"
        )
    source = None
    for op in piece.ops:
        if op.source != source:
            rows += ["", *_comment(source := op.source)]
        if piece.derivative and op is piece.ops[-1]:
            rows += [f"{name}.requires_grad_()" for name in piece.derivative.inputs]
        rows.append(_statement(op))
    result = piece.ops[-1].outputs[piece.output]
    if piece.derivative:
        rows += _differentiation(piece.derivative, result)
        rows += ["", "for gradient in gradients:", f"    {_print_counts('gradient')}"]
    else:
        rows += ["", _print_counts(result)]
    return "\n".join(rows) + "\n"


def _comment(text: str) -> Iterator[str]:
    """Yield `text` as comments that can do nothing. One like "coding: x" would set the file's encoding."""
    for row in textwrap.wrap(
        inert(" ".join(text.split())).replace("coding:", "coding :").replace("coding=", "coding ="), 100
    ):
        yield f"# {row}"


def _statement(op: SavedCall) -> str:
    keywords = [
        f"{name}={argument_source(value)}" for name, value in op.kwargs.items() if value != SavedArgument()
    ]
    call = (
        f"aten.{op.name.removesuffix('.default')}({', '.join([*map(argument_source, op.args), *keywords])})"
    )
    targets = ", ".join(op.outputs)
    return f"{f'[{targets}]' if op.name.startswith('_foreach') else targets} = {call}"


def _differentiation(derivative: Derivative, result: str) -> Iterator[str]:
    inputs = f"[{', '.join(derivative.inputs)}]"
    seed = derivative.gradient or f"torch.ones_like({result})"
    for remaining in reversed(range(derivative.order)):
        options = ", create_graph=True" if remaining else ""
        options += ", materialize_grads=True" if len(derivative.inputs) > 1 else ""
        yield f"gradients = torch.autograd.grad({result}, {inputs}, {seed}{options})"
        result, seed = "gradients", "[torch.ones_like(each) for each in gradients]"


def _print_counts(name: str) -> str:
    counts = f'int({name}.isnan().sum()), "NaN and", int({name}.isinf().sum()), "Inf in"'
    return f'print("{name}:", {counts}, {name}.numel())'
