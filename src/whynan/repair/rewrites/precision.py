"""More range for a value that overflows or underflows on the way to a result that would fit."""

from __future__ import annotations

import ast
from collections.abc import Iterator

import torch
from torch import Tensor

from whynan.diagnosis.wording import dtype_name
from whynan.repair import templates
from whynan.repair.context import AstRef, Candidate, RewriteContext
from whynan.repair.ranges import narrowings
from whynan.repair.source import Change, SourceFile
from whynan.repair.steps import Step, run_chain
from whynan.repair.trial import TOLERANCES, Trial, is_float, largest
from whynan.repair.usage import calls_named, imported, usage

METHODS = {torch.float16: "half", torch.bfloat16: "bfloat16", torch.float32: "float", torch.float64: "double"}
WIDER = {torch.float16: torch.float32, torch.bfloat16: torch.float64, torch.float32: torch.float64}
WIDENED = (
    "exp",
    "prod",
    "cumprod",
    "pow",
    "sum",
    "mul",
    "cosh",
    "sinh",
    "expm1",
    "var",
    "linalg_vector_norm",
)
SPELLED = {"linalg_vector_norm": ("norm",)}


def widen_expression(context: RewriteContext) -> Iterator[Candidate]:
    """Compute in a wider type from the op that leaves the range to the op that brings the value back."""
    origin = context.record.forward
    if origin is None or context.record.order or context.finding.cause not in ("overflow", "divide-by-zero"):
        return
    first = origin if context.finding.cause == "overflow" else _underflowed(context, origin)
    ref = first and context.locate_call(first)
    use = ref and ref.usage
    if not (first and ref and use and use.subject) or use.in_place or first.name not in WIDENED:
        return
    value = first.call.get("self")
    if (
        use.name not in SPELLED.get(first.name, (first.name,))
        or not is_float(value)
        or value.dtype not in WIDER
    ):
        return
    wide, chain = WIDER[value.dtype], origin.since([first])
    assert isinstance(ref.node, ast.expr)
    ends = narrowings(ref.file, ref.node)

    def before(x: Tensor) -> Tensor:
        return run_chain(chain, lambda step: step.run(self=x))

    # Only values are judged: the gradient of this intermediate one is not what reaches the operand.
    result = ends and Trial(order=0).compare(before, lambda x: before(x.to(wide)), [value], in_float64=True)
    is_cast_back = ends and context.origin and context.origin.node in ends
    most = torch.finfo(value.dtype).max if is_cast_back else torch.finfo(wide).max ** 0.9
    if not ends or not result or largest(result.value) > most:
        return
    changes = _casts(ref, use.subject, f".{METHODS[wide]}()", ends, f".{METHODS[value.dtype]}()")
    name, lines = dtype_name(wide), sorted({end.lineno for end in ends})
    trial = result.text.replace("operands:", f"operands in {name}:")
    caveat = (
        f"It is cast back on line {' and '.join(map(str, lines))}, after the op that brings it into range."
    )
    yield Candidate(f"Compute this part in {name}, which has the range for it.", changes, trial, caveat)


def _underflowed(context: RewriteContext, origin: Step) -> Step | None:
    """The earliest recorded step among those that the finding says underflowed."""
    refs = [
        context.locate(related) for related in context.finding.related if related.mechanism == "underflow"
    ]
    nodes = [ref.node for ref in refs if ref]
    return next((s for s in origin.lineage() if (ref := context.locate_call(s)) and ref.node in nodes), None)


def _casts(ref: AstRef, start: ast.expr, up: str, ends: list[ast.expr], down: str) -> list[Change]:
    file = ref.file

    def cast(node: ast.expr, method: str, inner: list[Change]) -> str:
        return str(templates.fill("{x}" + method, file, node, {"x": file.text_with(node, inner)}))

    first = file.replace(start, cast(start, up, []))
    holder = next((end for end in ends if end in file.ancestors(start)), None)
    changes = [
        file.replace_expression(end, cast(end, down, [first] if end is holder else [])) for end in ends
    ]
    return changes if holder else [file.replace_expression(start, first.text), *changes]


def wider_format(context: RewriteContext) -> Iterator[Candidate]:
    """Where float16 overflows, leave it everywhere: a value cast back to it would overflow again."""
    step = context.record.culprit
    if context.finding.cause != "overflow" or step is None:
        return
    operands = [value for value in step.call.inputs() if is_float(value)]
    if torch.float16 not in (step.call.get("dtype"), *(value.dtype for value in operands)):
        return
    autocast = any("autocast" in file.names for file in context.files)
    for dtype in (torch.bfloat16, torch.float32):
        # NumPy has no bfloat16, and autocast no float32.
        if (
            autocast
            if dtype == torch.float32
            else not autocast and any("numpy" in f.names for f in context.files)
        ):
            continue
        changes = [change for file in context.files for change in _respell(file, dtype)]
        if changes and (trial := _try_format(step, operands, dtype)):
            cost = (
                "It keeps about 2 digits where float16 keeps 3."
                if dtype == torch.bfloat16
                else "It takes twice the memory."
            )
            yield Candidate(
                f"Use {dtype_name(dtype)}, whose range is 3e38 where float16's is 65504.",
                changes,
                trial,
                cost,
            )


def _try_format(step: Step, operands: list[Tensor], dtype: torch.dtype) -> str | None:
    def after(*values: Tensor) -> Tensor:
        cast = tuple(value.to(dtype) if value.dtype == torch.float16 else value for value in values)
        return step.run_on(
            operands, cast, **({"dtype": dtype} if step.call.get("dtype") == torch.float16 else {})
        )

    tolerance = 2 * TOLERANCES.get(dtype, TOLERANCES[torch.float16])
    result = Trial(order=0).compare(
        lambda *values: step.run_on(operands, values), after, operands, tolerance=tolerance
    )
    return result and result.text.replace("operands:", f"operands of this one op in {dtype_name(dtype)}:")


def _respell(file: SourceFile, dtype: torch.dtype) -> Iterator[Change]:
    """Every choice of float16 in a file. A comparison with it is no choice."""
    for node in ast.walk(file.tree):
        if isinstance(node, ast.Attribute) and imported(file, node) in ("torch.float16", "torch.half"):
            if not any(isinstance(outer, ast.Compare) for outer in file.ancestors(node)):
                yield file.rename(node, dtype_name(dtype))
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "half":
            yield file.rename(node.func, METHODS[dtype])
    for call in calls_named(file, "autocast"):
        use = usage(file, call)
        if use and use.argument(1, "dtype") is None and (text := templates.fill("{torch}", file, call, {})):
            yield file.set_keyword(call, "dtype", f"{text}.{dtype_name(dtype)}")
