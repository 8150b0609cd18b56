"""Norms, deviations and decompositions at the points where they have no derivative."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from whynan.ops.syntax import FUNCTIONAL
from whynan.repair import templates
from whynan.repair.context import Candidate, RewriteContext
from whynan.repair.templates import number
from whynan.repair.trial import largest
from whynan.repair.usage import imported
from whynan.repair.variables import Hoister

DECOMPOSITIONS = {"_linalg_eigh": ("eigh", 0), "_linalg_svd": ("svd", 1)}
"""By aten op: the user's name for it, and which of its outputs holds the spectrum."""


def smooth_norm(context: RewriteContext) -> Iterator[Candidate]:
    """A 2-norm or a deviation, as the root of a clamped sum of squares."""
    ref, step = context.origin, context.record.forward
    use = ref and ref.usage
    if context.finding.cause not in ("singular-gradient", "masked-branch") or not (ref and use and step):
        return
    if (
        use.subject is None
        or not isinstance(ref.node, ast.Call)
        or step.name not in ("linalg_vector_norm", "std")
    ):
        return
    dims, x = step.call.get("dim"), step.call.get("self")
    options = [f"dim={dims[0] if len(dims) == 1 else tuple(dims)}"] if dims else []
    options += ["keepdim=True"] if dims and step.call.get("keepdim") else []
    if (use.name, step.name, step.call.get("ord")) == ("norm", "linalg_vector_norm", 2):
        squares = f"{'.abs()' * x.is_complex()}.square().sum({', '.join(options)})"
    elif use.name == step.name == "std":
        options += (
            [] if step.call.get("correction") in (None, 1) else [f"correction={step.call.get('correction')}"]
        )
        squares = f".var({', '.join(options)})"
    else:
        return
    least = number(1e-4 if x.dtype == torch.float16 else 1e-12)
    template = f"{{x}}{squares}.clamp(min={least}).sqrt()"
    result = context.trial.compare(
        lambda x: step.run(self=x)[0],
        lambda x: templates.evaluate(template, x=x),
        [x],
        may_move=step.run()[0] ** 2 < float(least),
    )
    if result and (
        text := templates.fill(template, ref.file, ref.node, {"x": ref.file.text_of(use.subject)})
    ):
        caveat = f"It is never below {number(math.sqrt(float(least)))}, and all its derivatives are 0 there."
        changes = [ref.file.replace_expression(ref.node, text)]
        yield Candidate(f"Use a {use.name} whose derivatives are defined at 0.", changes, result.text, caveat)


def smooth_hypot(context: RewriteContext) -> Iterator[Candidate]:
    ref, step = context.origin, context.record.forward
    use = ref and ref.usage
    if not (ref and use and step) or not use.name == step.name == "hypot" or len(use.operands) != 2:
        return
    least = number(1e-4 if context.dtype == torch.float16 else 1e-12)
    template = f"({{x}}.square() + {{y}}.square()).clamp(min={least}).sqrt()"
    result = context.trial.compare(
        torch.hypot, lambda x, y: templates.evaluate(template, x=x, y=y), step.call.inputs()
    )
    parts = dict(zip("xy", map(ref.file.text_of, use.operands), strict=True))
    text = templates.fill(template, ref.file, ref.node, parts)
    if result and text and isinstance(ref.node, ast.Call) and not use.in_place:
        caveat = f"It is never below {number(math.sqrt(float(least)))}, and its gradient is 0 there."
        changes = [ref.file.replace_expression(ref.node, text)]
        yield Candidate("Use a length whose derivative is defined at 0.", changes, result.text, caveat)


def larger_epsilon(context: RewriteContext) -> Iterator[Candidate]:
    """The default epsilon of normalize and cosine_similarity is 0 in float16."""
    ref, step = context.origin, context.record.forward
    if ref is None or step is None or step.name != "div" or context.dtype != torch.float16:
        return
    if not isinstance(ref.node, ast.Call) or imported(ref.file, ref.node.func) not in (
        f"{FUNCTIONAL}.normalize",
        f"{FUNCTIONAL}.cosine_similarity",
        "torch.cosine_similarity",
    ):
        return
    epsilon, operands = 1e-4, [step.call.get("self"), step.call.get("other")]
    if result := context.trial.compare(torch.div, lambda x, norm: x / norm.clamp(min=epsilon), operands):
        changes = [ref.file.set_keyword(ref.node, "eps", number(epsilon))]
        caveat = f"A vector shorter than {number(epsilon)} is divided by that, and not by its length."
        yield Candidate("Use an epsilon that float16 can hold.", changes, result.text, caveat)


def distinct_spectrum(context: RewriteContext) -> Iterator[Candidate]:
    """An uneven diagonal parts equal eigenvalues or singular values; a multiple of I would not."""
    ref, step = context.origin, context.record.forward
    use = ref and ref.usage
    if (
        context.finding.cause != "singular-gradient"
        or not (ref and use and step)
        or step.name not in DECOMPOSITIONS
    ):
        return
    name, spectrum = DECOMPOSITIONS[step.name]
    matrix, hoister = step.call.get("A"), Hoister(ref.file)
    if use.name != name or use.subject is None or (x := hoister.text(use.subject, "matrix")) is None:
        return

    def before(a: Tensor) -> Tensor:
        # The vectors are weighted by 0: their own values may change, but their gradient must be finite.
        outputs = step.run(A=a)
        return outputs[spectrum] + 0 * sum(output.abs().sum() for output in outputs)

    for fraction in (1e-6, 1e-5, 1e-4):
        step_size = number(10.0 ** round(math.log10(fraction * (largest(matrix) or 1))))
        uneven = "{torch}.eye(*{x}.shape[-2:]) * {torch}.linspace(1, 2, {x}.shape[-1])"
        template = f"{{x}} + {step_size} * ({uneven}).to({{x}})"
        result = context.trial.compare(
            before, lambda a, t=template: before(templates.evaluate(t, x=a)), [matrix], tolerance=1e-3
        )
        if result and (text := templates.fill(template, ref.file, use.subject, {"x": x})):
            changes = hoister.completed([ref.file.replace_expression(use.subject, text)])
            caveat = f"The spectrum moves by up to twice {step_size}, and the gradient can still be large."
            yield Candidate(
                "Part the equal values with a small, uneven diagonal.", changes, result.text, caveat
            )
            return
