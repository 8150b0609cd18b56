import dataclasses
import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from recorded_runs import HAS_ACTIVATIONS, Regressor, recorded_run, recorded_step

from whynan.diagnosis.divergence import reconsider
from whynan.recording.recorder import Recorder
from whynan.results.finding import Finding, OriginPlace
from whynan.results.history import History, OptimizerRecord, Series

OVERFLOW = Finding(
    headline="sum overflowed",
    cause="overflow",
    phase="forward",
    origin=OriginPlace(file="a.py", line=3, op="sum"),
)


def diagnose(history, **changes):
    return reconsider(dataclasses.replace(OVERFLOW, **{"step": history.steps, **changes}), history)


def test_a_rate_that_is_too_high():
    history, _ = recorded_run(lr=0.3, steps=500)
    finding = diagnose(history)
    assert (finding.cause, finding.origin, finding.phase) == ("divergence", OVERFLOW.origin, "forward")
    growth, loss = finding.divergence, history.whole("loss").values
    assert growth.onset <= 2
    assert math.isclose(growth.rate ** (history.steps - growth.onset), loss[-1] / loss[0], rel_tol=0.99)
    assert growth.layer in ("body", "last")
    assert "SGD, with rate 0.3 and momentum 0.9" in " ".join(growth.evidence)
    assert "zero_grad" in growth.ruled_out[0]
    assert ("Outsize inputs" in growth.ruled_out[-1]) == HAS_ACTIVATIONS
    assert "try 0.03" in finding.fix.text
    assert growth.lr_is_suspect
    assert finding.related == ()


def test_gradients_that_are_never_reset():
    finding = diagnose(recorded_run(lr=0.01, steps=1000, reset=False)[0])
    assert "never reset" in finding.headline
    assert [related.role for related in finding.related] == ["never-reset"]
    assert "zero_grad()" in finding.fix.text
    assert not finding.divergence.lr_is_suspect
    assert "zero_grad" not in " ".join(finding.divergence.ruled_out)


def test_the_onset_is_found_late_in_a_long_run():
    history, _ = recorded_run(lr=0, steps=1500, schedule=lambda step: 0.001 if step < 700 else 0.2)
    finding = diagnose(history)
    assert 695 <= finding.divergence.onset <= 705
    assert "had risen from 0.001 to 0.2" in " ".join(finding.divergence.evidence)


def test_the_layer_with_the_high_rate_leads():
    for name in ("body", "last"):
        torch.manual_seed(0)
        model = Regressor()
        groups = [
            {"params": m.parameters(), "lr": 3.0 if n == name else 1e-3} for n, m in model.named_children()
        ]
        optimizer, recorder = torch.optim.SGD(groups), Recorder([model])
        while recorded_step(recorder, optimizer, model(torch.randn(16, 8)).square().sum()):
            optimizer.zero_grad()
        assert diagnose(recorder.history()).divergence.layer == name


def test_a_loss_without_a_lower_bound():
    finding = diagnose(recorded_run(lr=0.05, steps=500, sign=-1)[0])
    assert "check its sign" in finding.fix.text


def test_an_outlier_that_sets_it_off():
    torch.manual_seed(0)
    weight = torch.ones(1, requires_grad=True)
    optimizer, recorder = torch.optim.SGD([weight], lr=0.01), Recorder()
    for _ in range(99):
        pull = 1e4 * weight.sum() if recorder.step == 40 else 0
        if not recorded_step(recorder, optimizer, weight.abs().pow(3).sum() + 1 + pull):
            break
        optimizer.zero_grad()
    assert "batch of step 40" in diagnose(recorder.history()).fix.text


def test_clipping_that_cannot_help():
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(10)))
    optimizer, recorder = torch.optim.Adam(model.parameters(), lr=0.2), Recorder([model])
    for _ in range(40):
        optimizer.zero_grad()
        loss = -model(torch.randn(8, 4)).abs().mean()
        recorder.before_backward([loss])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        recorder.read(optimizer)
        recorder.keep()
        optimizer.step()
    assert "clipped to 0.5, in vain" in " ".join(diagnose(recorder.history()).divergence.evidence)


def test_growth_outside_the_weights_is_not_put_down_to_the_rate():
    finding = diagnose(recorded_run(lr=0, steps=300, scale=lambda step: 2.0**step)[0])
    assert (finding.cause, finding.divergence.layer) == ("divergence", None)
    assert "carried from step to step" in finding.fix.text


def test_a_one_off_overflow_is_left_alone():
    for bad_step in (0, 1, 60):
        history, _ = recorded_run(
            lr=0.001, steps=99, scale=lambda step, at=bad_step: 1e38 if step == at else 1
        )
        assert history.steps == bad_step
        assert diagnose(history) == dataclasses.replace(OVERFLOW, step=bad_step)


def test_growth_after_the_overflow_or_long_before_it_is_not_its_cause():
    history, _ = recorded_run(lr=0, steps=500, schedule=lambda step: 0.001 if step < 50 else 1.0)
    assert diagnose(history).cause == "divergence"
    assert diagnose(history, step=40).cause == "overflow"
    assert diagnose(history, step=history.steps + 500).cause == "overflow"


def test_a_leap_just_before_an_overflow_is_mentioned():
    history, _ = recorded_run(lr=0.001, steps=99, scale=lambda step: 1e24 if step == 30 else 1)
    finding = diagnose(history)
    assert finding.cause == "overflow"
    assert "at step 30" in finding.notes[0]


def test_another_cause_is_kept_and_told_of_the_growth():
    finding = diagnose(recorded_run(lr=0.3, steps=15)[0], cause="divide-by-zero")
    assert finding.cause == "divide-by-zero"
    assert "already diverging" in finding.notes[0]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.floats(), max_size=30), st.lists(st.floats(), max_size=30), st.booleans())
def test_any_numbers_give_a_finding_on_the_same_line(losses, others, mounting):
    if mounting:
        losses = [*losses, 1.0, 1e3, 1e9, 1e20, 1e300]
    columns = [("loss", None, losses)] + [
        (quantity, layer, others)
        for quantity in ("lr", "input", "gradient", "update", "weight")
        for layer in (None, "a")
    ]
    series = [Series(quantity=q, layer=n, steps=tuple(range(len(v))), values=tuple(v)) for q, n, v in columns]
    history = History(steps=len(losses), optimizers=(OptimizerRecord(kind="SGD"),), series=tuple(series))
    finding = diagnose(history)
    assert finding.origin == OVERFLOW.origin
    assert finding.headline in str(finding)
