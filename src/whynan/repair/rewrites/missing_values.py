"""Missing values that the program masks out, but only after it has computed with them."""

from __future__ import annotations

import ast
from collections.abc import Iterator

import torch
from torch import Tensor

from whynan.repair import templates
from whynan.repair.context import ONLY_A_RUN, AstRef, Candidate, RewriteContext
from whynan.repair.rewrites.branches import selection
from whynan.repair.source import SourceFile
from whynan.repair.usage import usage
from whynan.repair.variables import Hoister, expanded, is_plain

ADVICE = "Take the missing values out before the arithmetic: masking afterwards leaves 0 * NaN."


def mask_first(context: RewriteContext) -> Iterator[Candidate]:
    finding = context.finding
    if finding.cause == "masked-branch" and context.origin and context.related("entered"):
        selector = next(filter(None, context.related("hid-it")), None)
        condition = selection(selector)[0] if selector and selector.file is context.origin.file else None
        if condition is not None:
            yield from _fill_gaps(context, context.origin, condition)
        yield from _select_first(context, context.origin)
    elif finding.cause == "bad-input":  # a product with the mask lets the NaN through
        for ref in filter(None, map(context.locate, finding.spread)):
            for product in (ref.node, *ref.file.ancestors(ref.node)):
                use = usage(ref.file, product)
                if use and use.name == "mul" and len(use.operands) == 2:
                    for value, mask in (use.operands, use.operands[::-1]):
                        yield from _fill_gaps(context, AstRef(ref.file, value), mask)


def _fill_gaps(context: RewriteContext, ref: AstRef, mask: ast.expr) -> Iterator[Candidate]:
    """Where `mask` is made by testing some `y` for NaN, and the spot computes with the same `y`."""
    file = ref.file
    tests = list(expanded(file, mask))
    tested = {ast.dump(subject) for test in tests if (subject := _tested(file, test)) and is_plain(subject)}
    if not isinstance(ref.node, ast.expr) or ref.node in tests:
        return
    parts = [part for part in expanded(file, ref.node) if isinstance(part, ast.expr) and part not in tests]
    uses = [part for part in parts if ast.dump(part) in tested and usage(file, file.parents[part])]
    template = "{x}.masked_fill(~{x}.isfinite(), 0)"
    changes = [
        file.replace_expression(use, str(templates.fill(template, file, use, {"x": file.text_of(use)})))
        for use in uses
    ]
    if changes:
        yield Candidate(
            ADVICE, changes, _trial(context), "The stand-in is 0, and your mask still discards it."
        )


def _tested(file: SourceFile, node: ast.AST) -> ast.expr | None:
    if isinstance(node, ast.Compare) and ast.dump(node.left) == ast.dump(node.comparators[0]):
        return node.left
    use = usage(file, node)
    return use.subject if use and use.name in ("isnan", "isfinite") else None


def _select_first(context: RewriteContext, ref: AstRef) -> Iterator[Candidate]:
    """nanmean(d ** 2) becomes nanmean(d[~d.isnan()] ** 2), where d is a difference, which is harmless."""
    file, use = ref.file, ref.usage
    outer = file.parents[ref.node]
    reduction = usage(file, file.parents[outer] if isinstance(outer, ast.Attribute) else outer)
    if not (use and use.subject and reduction) or use.name not in ("pow", "abs"):
        return
    inner = usage(file, use.subject)
    whole = len(reduction.operands) == 1 and not reduction.keywords
    if reduction.name not in ("nanmean", "nansum") or not whole or not inner or inner.name != "sub":
        return
    hoister = Hoister(file)
    if name := hoister.name(use.subject, "error"):
        changes = [file.replace_expression(use.subject, f"{name}[~{name}.isnan()]")]
        yield Candidate(ADVICE, hoister.completed(changes), _trial(context))


def _trial(context: RewriteContext) -> str:
    step = context.record.forward
    if step is None:
        return ONLY_A_RUN
    operands = [each for each in step.call.inputs() if each.is_floating_point()]

    def before(*values: Tensor) -> Tensor:
        return step.run_on(operands, values)

    def after(*values: Tensor) -> Tensor:
        return before(*(torch.where(value.isfinite(), value, 0) for value in values))

    result = context.trial.compare(before, after, operands)
    return result.text.replace("operands:", "operands, with 0 in the gaps:") if result else ONLY_A_RUN
