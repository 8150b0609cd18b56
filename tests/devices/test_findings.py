"""The same faults get the same findings as on the CPU."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from traced_runs import assert_unchanged, diagnose, failure, related

import whynan


@pytest.mark.parametrize(("value", "cause"), [(-1.0, "domain"), (0.0, "singular-gradient")])
def test_the_origin_is_found_in_both_passes(device, value, cause):
    def program():
        x = torch.tensor([1.0, value], device=device, requires_grad=True)
        x.sqrt().cpu().sum().backward()  # origin

    finding = diagnose(program)
    assert (finding.cause, finding.elements.index) == (cause, (1,))
    assert finding.fix.edits or cause == "domain"


def test_a_precursor_is_found_under_autocast(device):
    def program():
        with torch.autocast(device, torch.float16):
            chance = torch.tensor([-30.0], device=device).half().sigmoid()  # precursor
            whynan.check(chance.log())  # origin

    finding = diagnose(program)
    assert related(finding)["precursor"].mechanism == "underflow" and finding.float64_avoids


@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True}, {"foreach": False}], ids=str)
def test_training_with_a_mask_is_bit_identical(device, options):
    def program():
        model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3), nn.BatchNorm1d(8)).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        for _ in range(4):
            scores = model(torch.randn(8, 8).to(device))
            scores.masked_fill(torch.eye(8).bool().to(device), -math.inf).softmax(-1)[0, 1].backward()
            optimizer.step()
        return model.state_dict(), torch.rand(3, device=device)

    assert_unchanged(program)


@pytest.mark.parametrize("value", [1.0, 0.0], ids=["inf", "nan"])
def test_a_bad_value_is_followed_to_the_device_and_back(device, value):
    def program():
        with np.errstate(all="ignore"):
            ratios = np.array([1.0, value], "float32") / np.array([1.0, 0.0], "float32")
        x = torch.from_numpy(ratios)  # origin
        whynan.check((x.to(device) * 2).cpu())

    assert diagnose(program).cause == "bad-input"


@pytest.mark.parametrize("size", [1e30, -3e38])
def test_huge_finite_values_are_no_symptom(device, size):
    assert_unchanged(lambda: whynan.check(torch.full((9,), size, device=device).neg()))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_ctc_with_lengths_on_the_host_still_runs(device, reduction):
    def program():
        x = torch.randn(6, 3, 4).to(device)
        targets = torch.tensor([[1, 2], [1, 0], [2, 2]], device=device)
        lengths = {"input_lengths": torch.tensor([6, 6, 6]), "target_lengths": torch.tensor([2, 1, 2])}
        return F.ctc_loss(x.log_softmax(-1), targets, **lengths, reduction=reduction)

    assert_unchanged(program)


@pytest.mark.parametrize("is_new", [True, False], ids=["to", "copy_"])
def test_a_late_copy_to_the_host_keeps_its_origin(device, is_new):
    def program():
        y = torch.tensor([1.0, -1.0], device=device).log()  # origin
        landed = y.to("cpu", non_blocking=True) if is_new else torch.zeros(2).pin_memory().copy_(y, True)
        torch.accelerator.synchronize()
        whynan.check(landed.sum())

    assert diagnose(program).cause == "domain"


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("pin_memory", [False, True])
def test_a_samples_index_survives_the_move_to_the_device(device, pin_memory, workers):
    def program():
        data = torch.rand(96, 4)
        data[61, 1] = -1
        model = nn.Sequential(*[nn.Linear(4, 4) for _ in range(8)]).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for (x,) in DataLoader(TensorDataset(data), 8, pin_memory=pin_memory, num_workers=workers):
            optimizer.zero_grad()
            model(x.to(device, non_blocking=True).sqrt()).mean().backward()  # origin
            optimizer.step()

    assert diagnose(program).samples.indices == ("61",)


def test_an_edit_is_tried_through_dropout(device):
    def program(device):
        x = torch.tensor([0.0, 1.0] * 8, device=device, requires_grad=True)
        roots = x.sqrt()  # origin
        F.dropout(roots, 0.25).sum().backward()

    here, on_the_cpu = (diagnose(lambda each=each: program(each)) for each in (device, "cpu"))
    assert here.fix.edits == on_the_cpu.fix.edits and "a finite loss and gradients" in here.fix.trial


def test_a_device_made_the_default_changes_no_finding(device):
    def program():
        best = torch.full((2,), math.inf) * torch.zeros(2)  # origin
        whynan.check(best)

    expected = diagnose(program)
    with torch.device(device):
        assert str(diagnose(program)) == str(expected)


def test_a_hook_and_a_checkpoint_on_the_devices_thread_are_traced(device):
    def program():
        x = torch.ones(2, device=device, requires_grad=True)
        y = torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False)
        y.register_hook(lambda gradient: (-gradient).log())  # origin
        y.sum().backward()

    assert diagnose(program).phase == "backward"


def test_a_divergence_has_its_history(device):
    def program():
        model = nn.Linear(1, 1).to(device)
        optimizer, x = (
            torch.optim.SGD(model.parameters(), 0.2),
            torch.linspace(1, 5, 20, device=device)[:, None],
        )
        for _ in range(200):
            optimizer.zero_grad()
            (model(x) - 3 * x).square().mean().backward()
            optimizer.step()

    assert failure(program).finding.cause == "divergence"
