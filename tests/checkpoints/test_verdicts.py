"""What counts against a checkpoint, and what several of them show together."""

import math
import os

import pytest
import torch
from torch import nn

CAUSAL = torch.full((4, 4), -math.inf).triu(1)


def spoiled(tensor, value):
    tensor.view(-1)[1] = value
    return tensor


def state_dict(**buffers):
    model = nn.Linear(2, 2)
    for name, buffer in buffers.items():
        model.register_buffer(name, buffer)
    return nn.Sequential(model).state_dict()


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("table", CAUSAL),
        ("attn_bias", CAUSAL + torch.arange(4)),
        ("table", CAUSAL.half().clamp(min=torch.finfo(torch.half).min)),
        ("log_prior", torch.tensor([0.1, 0.2, 0.3, 0.4, 0]).log()),
        ("min_val", torch.tensor(math.inf)),
        ("max_val", torch.tensor(-math.inf)),
    ],
)
def test_a_deliberate_infinity_is_named_but_not_counted(inspect, name, values):
    torch.save(state_dict(**{name: values}), "a.pt")
    result = inspect("a.pt")
    assert result.status == 0 and f"not counted: 0.{name}." in result.said


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("mask", spoiled(CAUSAL.clone(), math.nan)),
        ("in_weight", CAUSAL),
        ("out_bias", spoiled(torch.zeros(4), -math.inf)),
        ("positions", spoiled(torch.arange(9.0), -math.inf)),
        ("running_var", spoiled(torch.ones(4), math.inf)),
        ("max_val", torch.tensor(math.inf)),
        ("loss", torch.tensor(math.nan)),
    ],
)
def test_any_other_counts(inspect, name, values):
    torch.save(state_dict(**{name: values}), "a.pt")
    assert inspect("a.pt").status == 3


def test_a_parameter_is_no_mask(inspect):
    model = nn.ParameterDict({"table": CAUSAL.clone()})
    optimizer = torch.optim.Adam(model.parameters())
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "a.pt")
    torch.save(model, "whole.pt")
    assert inspect("a.pt").status == inspect("whole.pt").status == 3


def test_metrics_are_named_but_not_counted(inspect):
    metrics = {"best_loss": math.inf, "best_val_loss": torch.tensor(math.inf), "losses": [1.0, math.nan]}
    torch.save({"model": state_dict(), **metrics}, "a.pt")
    result = inspect("a.pt")
    assert result.status == 0 and "best_loss (inf), losses.1 (NaN)" in result.said


def test_a_learning_rate_of_nan_counts(inspect):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD([{"params": model.parameters(), "lr": math.nan, "max_norm": math.inf}])
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "a.pt")
    result = inspect("a.pt")
    assert result.status == 3 and "param_groups.0.lr NaN" in result.said and "max_norm" not in result.said


def test_a_collapsed_loss_scale_is_remarked_on(inspect):
    torch.save({"model": state_dict(), "scaler": torch.amp.GradScaler("cpu", 2.0**-20).state_dict()}, "a.pt")
    assert "loss scale has fallen to 9.54e-7" in inspect("a.pt").said


def test_a_tied_weight_is_named_once_with_its_other_name(inspect):
    weight = torch.full((2, 2), math.nan)
    torch.save({"embed.weight": weight, "head.weight": weight}, "a.pt")
    assert "embed.weight all 4 are NaN tied to head.weight" in inspect("a.pt").said


def test_finite_flaws_make_a_checkpoint_unfit_but_exit_0(inspect):
    torch.save(state_dict(running_var=torch.ones(4)), "1.pt")
    torch.save(state_dict(running_var=spoiled(torch.ones(4), -0.5)), "2.pt")
    torch.save(state_dict(scale=torch.tensor([-60000.0]).half()), "3.pt")
    result = inspect(".")
    assert result.status == 0 and "fit to resume from is 1.pt" in result.said
    assert "0.running_var 1 of 4 negative, down to -0.5" in result.said
    assert "0.scale reaches 60,000 in magnitude; float16 ends at 65,504" in result.said


def save_run(names, sizes, steps=None):
    for at, (name, size) in enumerate(zip(names, sizes, strict=True)):
        weights = {"a.weight": torch.ones(2), "b.weight": torch.full((2,), size), "b.bias": torch.zeros(2)}
        torch.save({"model": weights} | ({"step": steps[at]} if steps else {}), name)


def test_checkpoints_are_ordered_by_their_own_step(inspect):
    save_run(["z.pt", "best.pt", "last.pt", "a.pt"], [1.0, 1.5, 400.0, math.nan], steps=[1, 2, 3, 4])
    said = inspect("a.pt", "best.pt", "last.pt", "z.pt").said
    assert "fit to resume from is last.pt" in said
    assert "Layer b grew most: its largest magnitude went from 1 to 400, in b.weight." in said
    assert "best.pt is the safer choice" in said
    assert "z.pt 1 1 fit best.pt 2 1.5 fit last.pt 3 400 fit a.pt 4 - NaN or Inf in 1 tensor" in said


def test_without_steps_they_are_in_natural_order(inspect):
    save_run(["run-900.pt", "run-1000.pt", "run-1100.pt"], [1.0, 1.1, math.inf])
    os.symlink("run-900.pt", "zzz.pt")
    said = inspect(".").said
    assert "fit to resume from is run-1000.pt" in said and "order of their names" in said
    assert "No layer's finite weights grew much" in said


def test_none_may_be_fit(inspect):
    save_run(["1.pt", "2.pt"], [math.nan, math.nan])
    assert "none of these 2 checkpoints is fit" in inspect(".").said


def test_files_with_different_tensors_are_not_offered_for_resuming(inspect):
    torch.save({"a": torch.ones(2)}, "1.pt")
    torch.save({"b": torch.full((2,), math.nan)}, "2.pt")
    result = inspect("1.pt", "2.pt")
    assert result.status == 3 and "resume" not in result.said and "not compared" in result.said


def test_a_stray_file_does_not_spoil_the_comparison(inspect):
    save_run(["b.pt", "a.pt"], [1.0, 1.0], steps=[1, 2])
    torch.save(torch.ones(3), "samples.pt")
    said = inspect(".").said
    assert "fit to resume from is a.pt" in said and "other tensors: samples.pt" in said
