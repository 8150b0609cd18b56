"""What the customary names in a checkpoint mean. A file seldom says more about a tensor than its name."""

from __future__ import annotations

import re

from whynan.results.checkpoints import RunCount

COUNTERS = {
    RunCount.STEP: (
        "global_step",
        "global_steps",
        "iter_num",
        "iteration",
        "num_updates",
        "step",
        "steps",
        "iter",
    ),
    RunCount.EPOCH: ("epoch", "current_epoch"),
}
"""The keys under which a run counts, the most telling first."""

RUNNING_STATISTICS = frozenset({"running_mean", "running_var"})
FULL_SIZE_STATE = ("exp_avg", "exp_avg_sq", "momentum_buffer", "square_avg", "sum", "state1")
"""Optimizer state that has the shape of its parameter."""
SQUARED_STATE = frozenset(
    {
        "exp_avg_sq",
        "max_exp_avg_sq",
        "exp_avg_sq_row",
        "exp_avg_sq_col",
        "exp_avg_var",
        "exp_inf",
        "square_avg",
        "acc_delta",
        "sum",
        "variance",
        "row_var",
        "col_var",
    }
)
"""Optimizer state that cannot be negative."""
UNMISTAKABLE_STATE = frozenset({"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg"})

SETTINGS = frozenset({"callbacks", "loops", "hyper_parameters", "hparams", "args", "config", "log_history"})
METRIC_WORDS = frozenset(
    {"loss", "losses", "best", "score", "scores", "metric", "metrics", "acc", "accuracy", "history"}
)
AVERAGE_WORDS = frozenset({"ema", "swa", "averaged", "shadow"})
MASK_WORDS = frozenset({"mask", "causal", "alibi", "prior"})
STARTS_AT_INF = frozenset({"min", "best", "high", "upper"})
STARTS_AT_MINUS_INF = frozenset({"max", "best", "low", "lower"})


def words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def leaf(name: str) -> str:
    return name.rpartition(".")[2]


def is_average(name: str) -> bool:
    return not AVERAGE_WORDS.isdisjoint(words(name))
