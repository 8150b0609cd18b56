"""Optimizer state is given its parameter's name as a fact only when it is one."""

import math
import random
import re

import pytest
import safetensors.torch
import torch
from torch import nn


def stepped(optimizer):
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.ones_like(parameter) if parameter.requires_grad else None
    optimizer.step()
    return optimizer


def save(model, optimizer, spoiled, state="exp_avg", **others):
    stepped(optimizer).state[spoiled][state].view(-1)[0] = math.nan
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), **others}, "a.pt")


def alike(count=3):
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(count)))


@pytest.mark.parametrize(
    ("make", "state"),
    [
        (torch.optim.AdamW, "exp_avg_sq"),
        (lambda parameters: torch.optim.SGD(parameters, momentum=0.9), "momentum_buffer"),
        (torch.optim.Adafactor, "row_var"),
        (torch.optim.Rprop, "prev"),
    ],
)
def test_a_shape_that_one_weight_has_is_a_fact(inspect, make, state):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 5))
    save(model, make(model.parameters()), model[2].weight, state, ema=model.state_dict())
    result = inspect("a.pt")
    assert result.status == 3 and f"{state} of 2.weight 1 NaN" in result.said


def test_order_gives_a_probable_name_past_buffers_and_frozen_and_tied_weights(inspect):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), *alike())
    model[0].requires_grad_(False)
    model[3].weight = model[2].weight
    save(model, torch.optim.Adam(model.parameters()), model[4].bias)
    assert "exp_avg of parameter 8, probably 4.bias 1 NaN" in inspect("a.pt").said


def test_a_choice_that_order_leaves_open_is_listed(inspect):
    model = alike()
    save(model, torch.optim.Adam(model[1:].parameters()), model[1].weight)
    assert "parameter 0 is probably one of 0.weight, 1.weight The optimizer" in inspect("a.pt").said


def test_saved_names_are_facts(inspect):
    model = alike()
    save(model, torch.optim.Adam(reversed(list(model.named_parameters()))), model[2].bias)
    assert "exp_avg of 2.bias 1 NaN" in inspect("a.pt").said


def test_a_whole_optimizer_knows_its_parameters(inspect):
    model = alike()
    optimizer = stepped(torch.optim.Adam(reversed(list(model.parameters()))))
    optimizer.state[model[2].bias]["exp_avg"][0] = math.nan
    torch.save({"optimizer": optimizer, "model": model}, "a.pt")
    assert "exp_avg of 2.bias 1 NaN" in inspect("a.pt").said


def test_an_optimizer_saved_alone_has_only_numbers(inspect):
    model = alike()
    save(nn.Identity(), torch.optim.Adam(model.parameters()), model[1].weight)
    said = inspect("a.pt").said
    assert "exp_avg of parameter 2 1 NaN" in said and "could not be matched" in said


def test_a_parameter_that_was_not_saved_leaves_no_facts(inspect):
    model, unsaved = nn.Linear(3, 1), nn.Parameter(torch.ones(1))
    save(model, torch.optim.Adam([*model.parameters(), unsaved]), unsaved)
    assert "exp_avg of parameter 2" in inspect("a.pt").said
    other = stepped(torch.optim.Adam(model.parameters())).state_dict()
    save(model, torch.optim.Adam([unsaved]), unsaved, other=other)
    assert "exp_avg of parameter 0 in optimizer" in inspect("a.pt").said


def test_two_models_with_an_optimizer_each(inspect):
    generator, critic = nn.Linear(2, 3), nn.Linear(3, 1)
    optimizers = [stepped(torch.optim.Adam(model.parameters())) for model in (generator, critic)]
    optimizers[1].state[critic.weight]["exp_avg"][0, 0] = math.inf
    states = [part.state_dict() for part in (generator, critic, *optimizers)]
    torch.save(dict(zip(["G", "D", "opt_G", "opt_D"], states, strict=True)), "a.pt")
    assert "exp_avg of D.weight in opt_D 1 inf" in inspect("a.pt").said


@pytest.mark.parametrize("seed", range(60))
def test_no_arrangement_gives_a_wrong_name(inspect, seed, tmp_path):
    """A fact is always right. A probable name is right too, unless the parameters were shuffled."""
    chance = random.Random(seed)
    model = nn.Sequential(*(nn.Linear(chance.randint(2, 3), chance.randint(2, 4)) for _ in range(11)))
    model[chance.randrange(11)].register_buffer("table", torch.ones(3, 3))
    named = [pair for pair in model.named_parameters() if chance.random() < 0.9]
    is_shuffled, is_sorted = seed % 3 == 0, seed % 2 == 0
    if is_shuffled:
        chance.shuffle(named)
    groups = {}
    for _, parameter in named:
        groups.setdefault(chance.choice([parameter.dim()] * 9 + [0]), []).append(parameter)
    optimizer = stepped(torch.optim.Adam({"params": group} for group in groups.values()))
    name, spoiled = chance.choice(named)
    optimizer.state[spoiled]["exp_avg"].fill_(math.nan)
    torch.save(optimizer.state_dict(), "optimizer.pt")
    (safetensors.torch.save_file if is_sorted else torch.save)(model.state_dict(), "model.bin")
    result = inspect(".")
    named_in_report = re.findall(r"\d+\.(?:weight|bias|table)", result.said)
    assert result.status == 3
    if "probably" not in result.said:
        assert named_in_report == [name]
    elif not is_shuffled:
        assert name in named_in_report
