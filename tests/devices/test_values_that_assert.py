"""On CUDA, a kernel that refuses its values stops the device. This file comes last, in case one does."""

import json

import pytest
import torch
from torch.nn import functional as F
from traced_runs import assert_unchanged, diagnose

import whynan
from whynan import cli

CALLS = {
    "bce": lambda p: F.binary_cross_entropy(p, torch.ones_like(p)),
    "multinomial": lambda p: torch.multinomial(p, 1),
    "bernoulli": torch.bernoulli,
    "index": lambda p: p.gather(0, p.long()),
}


@pytest.fixture(autouse=True)
def needs_asserts(device):
    if device == "mps":
        pytest.skip("MPS has no asserts")


@pytest.mark.parametrize("call", CALLS)
def test_the_value_is_explained_and_the_device_lives(device, call):
    def program():
        p = torch.tensor([0.25, -1.0], device=device).sqrt()  # origin
        CALLS[call](p).tolist()

    finding = diagnose(program)
    assert finding.cause == "domain" and torch.ones(1, device=device).item() == 1


@pytest.mark.parametrize("call", CALLS)
def test_sound_values_pass_and_draw_the_same_numbers(device, call):
    assert_unchanged(lambda: CALLS[call](torch.tensor([0.25, -torch.inf], device=device).exp() / 2))


def test_an_assert_with_no_nan_behind_it_gets_its_line(simulated, capsys):
    with pytest.raises(RuntimeError, match="device-side assert"), whynan.trace() as session:
        scores = torch.ones(1, 2, device="sim", requires_grad=True)
        F.cross_entropy(scores, torch.tensor([5], device="sim")).backward()
    (note,) = session.notes
    assert "a kernel's assert has stopped the device at or before test_values_that_assert.py" in note
    assert not session.findings


SCRIPT = """
import torch, whynan
data = torch.rand(40, 2)
data[33] = torch.nan
model = torch.nn.Linear(2, 1).to("sim")
optimizer = torch.optim.SGD(model.parameters(), 0.1)
loader = torch.utils.data.DataLoader(data, 4)

def step(x):
    optimizer.zero_grad()
    p = model(x.to("sim")).sigmoid()
    torch.nn.functional.binary_cross_entropy(p, torch.ones_like(p)).backward()
    optimizer.step()

"""
LOOPS = {
    "watch": "for x in whynan.watch(loader, model, optimizer): step(x)",
    "with watch": "with whynan.watch(loader, model, optimizer) as batches:\n  for x in batches: step(x)",
    "guard": "step = whynan.guard(model, optimizer, on_failure='skip')(step)\nfor x in loader: step(x)",
}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_watcher_says_what_it_can(simulated, loop, capsys):
    with pytest.raises(RuntimeError, match="device-side assert") as caught:
        exec(SCRIPT + LOOPS[loop], {})
    assert caught.value.__context__ is None
    del caught
    said = " ".join(capsys.readouterr().err.split())
    assert said.count("stopped the device by step 8") == 1
    assert "already held NaN" in said and "run the script under `whynan run`" in said


def test_the_command_that_the_cheap_mode_gives_explains_it(simulated, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT + "for x in loader:\n    step(x)")
    assert cli.main(["run", "--watch", "train.py"]) == 1
    command = " ".join(capsys.readouterr().err.split()).partition("run `whynan ")[2].partition("`")[0].split()
    assert command == ["run", "--watch", "--trace-from", "7", "train.py"]
    simulated.switch("dead", False)
    assert cli.main([*command[:-1], "--json", "report.json", "train.py"]) == 3
    assert json.loads((tmp_path / "report.json").read_text())["findings"][0]["step"] == 8
