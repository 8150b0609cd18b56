"""Formulas that overflow or underflow, each with a form that does not."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Identity:
    """Two templates for the same function, of which the second does not overflow or underflow.

    `{m}` stands for a mask of zeros and ones, and `{w}` for weights above 0.
    """

    name: str
    unstable: str
    stable: str
    caveat: str = ""
    domain: tuple[float, float] | None = None
    """For a form that clamps: where `x` must lie, or the clamp would hide an error."""
    needs_asymmetry: bool = False


SIGN_IS_LOST = "It takes |det|, as a change of variables does."
KEPT_INSIDE = "Within 1e-6 of either end, the operand now passes back no gradient."
AT_ONE = "A probability that has rounded to 1 is taken as 1 - 1e-7, and passes back no gradient."
_MASKED = "{x}.masked_fill({m} == 0, -{torch}.inf)"
_FILLED = "{x}.masked_fill({m}, -{torch}.inf)"
_LOG_OF_THE_REST = "(-{x}.clamp(max=-1e-7).expm1()).log()"
_EARLY_MASK = "the mask before exp"

IDENTITIES = (
    Identity("log_softmax", "{x}.softmax({dim}).log()", "{x}.log_softmax({dim})"),
    Identity("log_softmax", "({x}.exp() / {x}.exp().sum({over})).log()", "{x}.log_softmax({dim})"),
    Identity("logsumexp", "({y}.exp() / {x}.exp().sum({over})).log()", "{y} - {x}.logsumexp({over})"),
    Identity("logsumexp", "({y}.exp() / {x}.exp().sum()).log()", "{y} - {x}.flatten().logsumexp(0)"),
    Identity(
        "logsumexp",
        "({y}.exp() / ({y}.exp() + {x}.exp().sum({over}))).log()",
        "{F}.logsigmoid({y} - {x}.logsumexp({over}))",
    ),
    Identity("logsigmoid", "({x}.exp() / ({x}.exp() + {y}.exp())).log()", "{F}.logsigmoid({x} - {y})"),
    Identity("softmax", "{x}.exp() / {x}.exp().sum({over})", "{x}.softmax({dim})"),
    Identity("softmax", "{x}.exp() / {x}.exp().sum()", "{x}.flatten().softmax(0).view_as({x})"),
    Identity("logsigmoid", "{x}.sigmoid().log()", "{F}.logsigmoid({x})"),
    Identity("logsigmoid", "(1 - {x}.sigmoid()).log()", "{F}.logsigmoid(-{x})"),
    Identity("logsigmoid", "(-{x}.sigmoid()).log1p()", "{F}.logsigmoid(-{x})"),
    Identity("logsigmoid", "(1 / (1 + {x}.exp())).log()", "{F}.logsigmoid(-{x})"),
    Identity("logsigmoid", "(1 - 1 / (1 + {x}.exp())).log()", "{F}.logsigmoid({x})"),
    Identity("softplus", "(1 + {x}.exp()).log()", "{F}.softplus({x})"),
    Identity("softplus", "{x}.exp().log1p()", "{F}.softplus({x})"),
    Identity("sigmoid", "1 / (1 + {x}.exp())", "{torch}.sigmoid(-{x})"),
    Identity("sigmoid", "{x}.exp() / (1 + {x}.exp())", "{x}.sigmoid()"),
    Identity("sigmoid", "{x}.exp() / ({x}.exp() + {y}.exp())", "{torch}.sigmoid({x} - {y})"),
    Identity("sigmoid", "{y} / (1 + {x}.exp())", "{y} * {torch}.sigmoid(-{x})"),
    Identity("tanh", "({x}.exp() - (-{x}).exp()) / ({x}.exp() + (-{x}).exp())", "{x}.tanh()"),
    Identity("tanh", "({x}.exp() - 1) / ({x}.exp() + 1)", "{torch}.tanh({x} / 2)"),
    Identity("tanh", "(1 - {x}.exp()) / (1 + {x}.exp())", "{torch}.tanh(-{x} / 2)"),
    Identity("logsumexp", "({x}.exp() * {m}).sum({over}).log()", _MASKED + ".logsumexp({over})"),
    Identity("logsumexp", "({x}.exp() * {w}).sum({over}).log()", "({w}.log() + {x}).logsumexp({over})"),
    Identity(
        "logsumexp",
        "({y}.softmax({dim}) * {x}.exp()).sum({over}).log()",
        "({y}.log_softmax({dim}) + {x}).logsumexp({over})",
    ),
    Identity("logsumexp", "{x}.exp().masked_fill({m}, 0).sum({over}).log()", _FILLED + ".logsumexp({over})"),
    Identity(
        "logsumexp",
        "({y}.exp() / ({x}.exp() * {m}).sum({over})).log()",
        "{y} - " + _MASKED + ".logsumexp({over})",
    ),
    Identity(
        "logsumexp",
        "({y}.exp() / {x}.exp().masked_fill({m}, 0).sum({over})).log()",
        "{y} - " + _FILLED + ".logsumexp({over})",
    ),
    Identity(
        "logsumexp",
        "(({y}.exp() * {m}).sum({over}) / {x}.exp().sum({over})).log()",
        "{y}.masked_fill({m} == 0, -{torch}.inf).logsumexp({over}) - {x}.logsumexp({over})",
    ),
    Identity("softmax", "{x}.exp() * {m} / ({x}.exp() * {m}).sum({over})", _MASKED + ".softmax({dim})"),
    Identity(
        "softmax", "{x}.exp() * {w} / ({x}.exp() * {w}).sum({over})", "({w}.log() + {x}).softmax({dim})"
    ),
    Identity(
        "softmax",
        "{x}.softmax({dim}) * {m} / ({x}.softmax({dim}) * {m}).sum({over})",
        _MASKED + ".softmax({dim})",
    ),
    Identity(
        "a softmax of logsigmoid",
        "{x}.sigmoid() / {x}.sigmoid().sum({over})",
        "{F}.logsigmoid({x}).softmax({dim})",
    ),
    Identity(
        "a softmax of logsigmoid",
        "{x}.sigmoid().gather({a}, {b}) / {x}.sigmoid().gather({a}, {b}).sum({over})",
        "{F}.logsigmoid({x}.gather({a}, {b})).softmax({dim})",
    ),
    Identity(_EARLY_MASK, "{x}.exp() * {m}", _MASKED + ".exp()"),
    Identity(_EARLY_MASK, "{x}.exp().masked_fill({m}, 0)", _FILLED + ".exp()"),
    Identity(_EARLY_MASK, "{torch}.where({m}, {x}.exp(), 0)", "{x}.masked_fill(~{m}, -{torch}.inf).exp()"),
    Identity(_EARLY_MASK, "{x}.exp().tril()", "{x}.tril().exp().tril()"),
    Identity("logsumexp", "{x}.exp().sum({over}).log()", "{x}.logsumexp({over})"),
    Identity("logsumexp", "{x}.exp().sum().log()", "{x}.flatten().logsumexp(0)"),
    Identity("logsumexp", "{x}.exp().mean().log()", "{x}.flatten().logsumexp(0) - {math}.log({x}.numel())"),
    Identity("logcumsumexp", "{x}.exp().cumsum({dim}).log()", "{x}.logcumsumexp({dim})"),
    Identity("logaddexp", "({x}.exp() + {y}.exp()).log()", "{torch}.logaddexp({x}, {y})"),
    Identity("the exponent itself", "{x}.exp().log()", "{x}"),
    Identity("expm1", "({x}.exp() - 1).log()", "{x} + (-(-{x}).expm1()).log()"),
    Identity("expm1", "(1 - {x}.exp()).log()", "(-{x}.expm1()).log()"),
    Identity("expm1", "(-{x}.exp()).log1p()", "(-{x}.expm1()).log()"),
    Identity("expm1", "(1 - {x}.exp()).log()", _LOG_OF_THE_REST, AT_ONE, (-math.inf, 0)),
    Identity("expm1", "(-{x}.exp()).log1p()", _LOG_OF_THE_REST, AT_ONE, (-math.inf, 0)),
    Identity("softplus", "{x}.cosh().log()", "{x} + {F}.softplus(-2 * {x}) - 0.69314718056"),
    Identity("softplus", "(1 - {x}.tanh() ** 2).log()", "2 * (0.69314718056 - {x} - {F}.softplus(-2 * {x}))"),
    Identity("a sum of logarithms", "{x}.prod({over}).log()", "{x}.log().sum({over})"),
    Identity("a sum of logarithms", "{x}.prod().log()", "{x}.log().sum()"),
    Identity("logit", "({x} / (1 - {x})).log()", "{x}.logit(eps=1e-6)", KEPT_INSIDE, (0, 1)),
    Identity(
        "atanh",
        "((1 + {x}) / (1 - {x})).log()",
        "2 * {x}.clamp(-1 + 1e-6, 1 - 1e-6).atanh()",
        KEPT_INSIDE,
        (-1, 1),
    ),
    Identity("slogdet", "{x}.logdet()", "{x}.slogdet().logabsdet", SIGN_IS_LOST, needs_asymmetry=True),
    Identity("slogdet", "{x}.det().log()", "{x}.slogdet().logabsdet", SIGN_IS_LOST, needs_asymmetry=True),
    Identity("slogdet", "{x}.det().abs().log()", "{x}.slogdet().logabsdet"),
)


COMPLEMENTS = (
    Identity("expm1", "1 - {x}.exp()", "-{x}.expm1()"),
    Identity("expm1", "{x}.exp() - 1", "{x}.expm1()"),
    Identity("the sigmoid of the negation", "1 - {x}.sigmoid()", "{torch}.sigmoid(-{x})"),
)
"""These do not fail themselves. They round to 0, and a later op fails on that."""
