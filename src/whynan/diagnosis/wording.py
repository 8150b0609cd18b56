"""Numbers, ops and operands in the user's words."""

from __future__ import annotations

import math
import re

import torch
from torch import Tensor

from whynan.diagnosis.spelling import spelled_call
from whynan.graph.calls import Call
from whynan.graph.sites import Site, library_of, module_path, place_of, running_modules
from whynan.results.finding import OriginPlace

LONGEST_NAME = 36
Number = float | complex

_PLAIN_NAMES = {
    "addmm": "matmul",
    "mm": "matmul",
    "bmm": "matmul",
    "mv": "matmul",
    "baddbmm": "matmul",
    "rsub": "sub",
    "to_copy": "cast",
    "linalg_vector_norm": "norm",
    "local_scalar_dense": "item",
    "lift_fresh": "tensor",
    "clamp_min": "clamp",
    "clamp_max": "clamp",
}
_CASTS = ("cast", "to", "half", "float", "double", "bfloat16", "type", "type_as")
_NOUNS = {
    "add": "a sum",
    "sub": "a subtraction",
    "mul": "a product",
    "div": "a division",
    "addcdiv": "a division",
    "addcmul": "a product",
    "pow": "a power",
    "matmul": "a matrix product",
    **dict.fromkeys(_CASTS, "a cast"),
    "copy": "an assignment",
    "step": "the optimizer step",
    "index": "indexing",
    "index_put": "an indexed assignment",
    "slice": "a slice",
    "select": "indexing",
}
_POSITIONS = ("one ", "left side", "right side")
_COMPARISON = re.compile(r" (<|>|[<>=!]=) (?![^(\[]*[\])])")
_SYNONYMS = {"square": "pow", "true_divide": "div", "divide": "div", "multiply": "mul", "clip": "clamp"}
_ROLES = {
    "div": {"self": "numerator", "other": "denominator"},
    "reciprocal": {"self": "denominator"},
    "addcdiv": {"self": "old value", "tensor1": "numerator", "tensor2": "denominator", "value": "factor"},
    "addcmul": {"self": "old value", "tensor1": "one factor", "tensor2": "the other", "value": "weight"},
    "pow": {"self": "base"},
    "xlogy": {"self": "factor", "other": "argument of the log"},
    "mul": {"self": "one factor", "other": "the other"},
    "add": {"self": "one term", "other": "the other"},
    "sub": {"self": "left side", "other": "right side"},
    "rsub": {"other": "left side", "self": "right side"},
    "addmm": {"self": "bias", "mat1": "left factor", "mat2": "right factor"},
    "mm": {"self": "left factor", "mat2": "right factor"},
    "bmm": {"self": "left factor", "mat2": "right factor"},
    "mv": {"self": "left factor", "vec": "right factor"},
}


def number(value: Number) -> str:
    """Four digits, or as many as it takes not to pass for exactly 1."""
    if isinstance(value, complex):
        return f"{number(value.real)}{'' if value.imag < 0 else '+'}{number(value.imag)}j"
    if math.isnan(value):
        return "NaN"
    spellings = (f"{value + 0.0:.{digits}g}" for digits in range(5 if 1e4 <= abs(value) < 1e5 else 4, 18))
    text = next(text for text in spellings if abs(float(text)) != 1 or abs(value) == 1)
    return re.sub(r"e\+?(-?)0?", r"e\1", text)


def in_a_sentence(name: str) -> str:
    """An operand's name, with an article if it is only a role."""
    return f"the {name}" if name in ("input", "base", "denominator", "argument of the log") else name


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def kernel_name(site: Site) -> str:
    name = re.sub(r"^_*(native_|cudnn_|mkldnn_|special_)?|_forward$|_ex$|_interface$", "", site.op.name)
    return _PLAIN_NAMES.get(name, name.removeprefix("linalg_"))


def op_name(site: Site) -> str:
    """What the user called: `cross_entropy` or `Linear`, and not the kernel that did the work."""
    site = site.home
    modules = running_modules(site) if not site.direct else []
    if modules and type(modules[-1]).__module__.startswith("torch.nn."):
        return type(modules[-1]).__name__
    called = spelled_call(site).name
    return called if called not in ("", "apply") else kernel_name(site)


def op_phrase(site: Site) -> str:
    """An op as the subject of a sentence: "log", "a division", "softmax inside MultiheadAttention"."""
    site = site.home
    called, kernel = op_name(site), kernel_name(site)
    is_part = site.op.pointwise or kernel in ("softmax", "log_softmax")
    if is_part and not _is_same(called, kernel) and kernel.replace("_", "") not in called.lower():
        return f"{_NOUNS.get(kernel, kernel)} inside {'the optimizer' if called == 'step' else called}"
    return _NOUNS.get(called, called)


def _is_same(called: str, kernel: str) -> bool:
    if kernel == "cast":
        return called in (*_CASTS, "tensor", "as_tensor")
    return _SYNONYMS.get(called, called) == kernel or (called, kernel) in (
        ("div", "reciprocal"),
        ("div", "mul"),
    )


def operand_names(call: Call) -> dict[str, str]:
    """A name for each argument: the user's own expression where it is short and certain, else its role."""
    arguments = list(call.op.bind(call.args, {}))
    roles = _ROLES.get(call.op.name, {})
    names = {name: roles.get(name, "input" if name == "self" else name) for name in call.named()}
    if names.get("other") == "the other" and not isinstance(call.get("other"), Tensor):
        names["other"] = "constant"
    spelled, kernel = spelled_call(call.site), kernel_name(call.site)
    texts = list(spelled.operands)
    if call.site.code is None and call.site.library is None:
        return names
    if not (spelled.is_operator or call.site.direct) or not _is_same(spelled.name, kernel):
        return names
    if call.op.name == "addmm" or (spelled.name, kernel) == ("div", "mul"):
        return names
    if call.op.name in ("rsub", "reciprocal") and spelled.is_operator:
        texts.reverse()
    elif spelled.is_operator and kernel in ("add", "mul") and not isinstance(call.args[1], Tensor):
        # `2 * x` arrives as `x * 2`, so only a literal tells which side is the tensor.
        texts = [text for text in texts if not is_literal(text)]
        texts = texts if len(texts) == 1 else []
    for name, text in zip(arguments, texts, strict=False):
        if text and len(text) <= LONGEST_NAME:
            names[name] = f"({text})" if _COMPARISON.search(text) else text
    return names


def is_role(name: str) -> bool:
    """Whether an operand's name says only where it stands, and so adds nothing to its value."""
    return name in ("input", "src", "alpha", "constant", "the other") or name.startswith(_POSITIONS)


def is_literal(text: str | None) -> bool:
    return bool(text and re.fullmatch(r"[-+]?[\d.][\d._]*(e[-+]?\d+)?", text))


def origin_at(site: Site) -> OriginPlace | None:
    place = place_of(site)
    if place is None:
        return None
    library = library_of(site) if site.home.code is not None else None
    return OriginPlace(**place.span(), op=op_name(site), module=module_path(site), library=library)
