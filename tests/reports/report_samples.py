"""Reports made by hand, in which every part of the model is used."""

import dataclasses
import math
import random

from whynan.results.finding import (
    Divergence,
    Edit,
    Elements,
    Finding,
    Fix,
    Hop,
    Layer,
    Operand,
    OriginPlace,
    Place,
    Related,
    Samples,
    Symptom,
)
from whynan.results.history import Alert, History, OptimizerRecord, Series
from whynan.results.report import Report

MARKUP = "</style></title></code>\"'><img src=x onerror=alert(1)>[red]x[/red]{{ 7 * 7 }}\x1b[2J\u202e\ud800"


def place(line, source, marked):
    column = source.index(marked)
    span = {"end_line": line, "column": column, "end_column": column + len(marked)}
    return {"file": "train.py", "line": line, "function": "forward", "source": source, **span}


LOG_LINE = "        surprise = -torch.log(weights) * keep"
FINDING = Finding(
    headline="log of 0 is -inf",
    cause="divide-by-zero",
    phase="forward",
    step=120,
    origin=OriginPlace(
        **place(31, LOG_LINE, "torch.log(weights)"),
        op="log",
        module="blocks.1.router",
        library=Place(file="/env/site-packages/gates/top.py", line=7, source="return x.log()"),
    ),
    symptom=Symptom("loss", "the loss is NaN", Place(**place(58, "    loss.backward()", "loss.backward()"))),
    elements=Elements(
        count=3,
        shape=(8, 16),
        dtype="float32",
        index=(2, 5),
        result="-inf",
        operands=(Operand("weights", "0.0"),),
        grid=("." * 16,) * 2 + (".....##.........",) + ("." * 16,) * 3 + ("...........#....", "." * 16),
    ),
    samples=Samples(2, (2, 6), ("1041", "77")),
    explanation="log has a pole at 0.",
    float64_avoids=True,
    related=(
        Related(
            **place(30, "        weights = scores.softmax(-1)", "scores.softmax(-1)"),
            role="made-the-operand",
            text="softmax underflowed to 0.",
            mechanism="underflow",
        ),
        Related(
            **place(29, "        scores = self.gate(x) / heat", "self.gate(x) / heat"),
            role="made-the-operand",
            text="The scores lie 131 apart.",
        ),
    ),
    spread=(
        Hop(
            **place(44, "            x = x + block(x)", "x + block(x)"),
            op="add",
            phase="forward",
            value="inf",
            repeats=1200,
        ),
        Hop(**place(57, "    loss = x.std()", "x.std()"), op="std", phase="forward", value="NaN"),
    ),
    fix=Fix(
        "Stay in log space.",
        (
            Edit(
                file="train.py",
                line=31,
                end_line=31,
                before=LOG_LINE,
                text="        surprise = -scores.log_softmax(-1) * keep",
            ),
        ),
        "On the recorded operands the result is finite, and the other 125 elements are unchanged.",
        alternatives=(Fix("Raise the temperature."),),
    ),
    layers=(
        Layer("", "Model"),
        Layer("embed", "Embedding"),
        Layer("blocks", "ModuleList"),
        Layer("blocks.0", "Block"),
        Layer("blocks.1", "Block"),
        Layer("blocks.1.norm", "LayerNorm"),
        Layer("blocks.1.router", "Router"),
        Layer("head", "Linear"),
    ),
    notes=("Compiled code ran eagerly.",),
)


def history(layers=6, points=121, optimizers=1, onset=80):
    """A run that grows from step `onset`, led by the layer blocks.1, and ends in Inf."""
    noise = random.Random(onset)
    steps = tuple(range(points))

    def series(quantity, layer, optimizer, level, rate):
        values = [level * noise.uniform(0.7, 1.4) * rate ** min(max(0, step - onset), 50) for step in steps]
        if quantity in ("loss", "gradient") and onset < points:
            values[-1] = math.inf
        return Series(quantity=quantity, layer=layer, optimizer=optimizer, steps=steps, values=tuple(values))

    every = []
    for optimizer in range(optimizers):
        every.append(series("loss", None, optimizer, 2.0, 1.5))
        every.append(Series(quantity="lr", optimizer=optimizer, steps=steps, values=(3e-3,) * points))
        for quantity in ("activation", "gradient", "update", "weight"):
            for index in range(layers):
                rate = 1.4 if index == 1 else 1.15
                every.append(series(quantity, f"blocks.{index}", optimizer, 0.01 * (1 + index) ** 2, rate))
        every.append(series("gradient", None, optimizer, 1.0, 1.3))
    return History(
        steps=points,
        optimizers=(OptimizerRecord(kind="SGD"),) * optimizers,
        series=tuple(every),
        alerts=(Alert(kind="divergence", step=onset + 12, text="The loss has grown for 12 steps."),)
        * (onset < points),
    )


DIVERGED = dataclasses.replace(
    FINDING,
    headline="training diverged from step 80",
    cause="divergence",
    divergence=Divergence(
        onset=80,
        layer="blocks.1",
        rate=1.4,
        evidence=("Updates outgrew the weights.",),
        ruled_out=("A bad batch.",),
    ),
)
REPORT = Report(
    findings=(DIVERGED, FINDING),
    notes=("detect_anomaly was suspended.",),
    command="train.py --epochs 3",
    versions={"whynan": "0.1.0", "torch": "2.13.0"},
    history=history(),
)
KEYWORDS = ("cause", "phase", "role", "quantity")


def with_texts(value, change):
    """`value` with `change` applied to each of its free texts."""
    if dataclasses.is_dataclass(value):
        fixed = (*KEYWORDS, "kind") if isinstance(value, Symptom | Alert) else KEYWORDS
        names = [field.name for field in dataclasses.fields(value) if field.name not in fixed]
        return dataclasses.replace(
            value, **{name: with_texts(getattr(value, name), change) for name in names}
        )
    if isinstance(value, tuple):
        return tuple(with_texts(item, change) for item in value)
    if isinstance(value, dict):
        return {change(key): change(item) for key, item in value.items()}
    return change(value) if isinstance(value, str) else value
