import json
import subprocess
import sys

import pytest
import torch
from recorded_runs import Regressor
from torch.nn import functional as F
from torch.optim import optimizer as optimizer_module

import whynan


def regression(model):
    x = torch.randn(16, 8)
    return F.l1_loss(model(x), x[:, :2], reduction="sum")


def test_a_traced_divergence_names_the_lines_that_matter(capsys):
    torch.manual_seed(0)
    with pytest.raises(whynan.NonFiniteError) as caught, whynan.trace() as trace:
        model = Regressor()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        for _ in range(300):
            regression(model).backward()
            optimizer.step()
    finding, (record,) = caught.value.finding, trace.history.optimizers
    assert (finding.cause, finding.step) == ("divergence", trace.history.steps)
    assert finding.divergence.layer in ("body", "last")
    assert [related.source.strip() for related in finding.related] == ["regression(model).backward()"]
    assert "torch.optim.SGD(" in record.created.source
    assert (record.initial_lr, record.stepped.source.strip()) == (0.05, "optimizer.step()")
    assert capsys.readouterr().err.count("training is diverging") == 1


def test_closures_and_nested_steps_count_once():
    class Outer(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    model, losses = Regressor(), []
    torch.optim.SGD(model.parameters())  # gives the base class its hooks too

    def closure():
        model.zero_grad()
        losses.append(regression(model))
        losses[-1].backward()
        return losses[-1]

    with whynan.trace() as trace:
        optimizer = Outer(model.parameters(), lr=1e-3)
        for _ in range(3):
            optimizer.step(closure)
    assert trace.history.whole("loss").values == pytest.approx([loss.item() for loss in losses], rel=1e-5)


@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scalers_scale_and_skips_stay_out_of_the_history(fused):
    torch.manual_seed(0)
    model, scaler, sent = Regressor(), torch.amp.GradScaler("cpu", init_scale=2.0**17), []
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    with whynan.trace(writer=lambda scalars, step: sent.append(scalars)) as trace:
        for _ in range(12):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = regression(model)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    history = trace.history
    assert 0 < len(history.whole("loss").values) < 12
    assert history.whole("loss").values[-1] == pytest.approx(loss.item(), rel=1e-4)
    assert max(history.whole("gradient").values) < 100
    assert "whynan/weight/body" in sent[0]


def test_torch_is_left_as_it_was():
    def state():
        hooks = optimizer_module._global_optimizer_pre_hooks, optimizer_module._global_optimizer_post_hooks
        return torch.optim.Optimizer.__init__, torch.amp.GradScaler.scale, [dict(each) for each in hooks]

    before = state()
    with whynan.trace():
        assert state() != before
    assert state() == before


def test_a_healthy_run_writes_its_history(tmp_path):
    (tmp_path / "fit.py").write_text(
        "import torch\n"
        "def main():\n"
        "    model = torch.nn.Sequential(torch.nn.Linear(2, 2))\n"
        "    optimizer = torch.optim.SGD(model.parameters(), lr=0.25)\n"
        "    for _ in range(3):\n"
        "        model(torch.ones(2)).sum().backward()\n"
        "        optimizer.step()\n"
        "main()\n"
    )
    command = [sys.executable, "-m", "whynan", "run", "--json", "report.json", "fit.py"]
    assert subprocess.run(command, cwd=tmp_path, check=True, capture_output=True).stderr == b""
    history = json.loads((tmp_path / "report.json").read_text())["history"]
    assert history["series"][0]["values"] == [0.25] * 3
    assert history["optimizers"][0]["never_reset"] == ["0"]


def diverged(train):
    torch.manual_seed(0)
    with pytest.raises(whynan.NonFiniteError) as caught, whynan.trace():
        train()
    assert caught.value.finding.cause == "divergence"
    return caught.value.finding


@pytest.mark.parametrize("reset", [True, False])
def test_weights_updated_by_hand_are_recorded_too(reset):
    def train():
        model = Regressor()
        for _ in range(2000):
            model(torch.randn(16, 8)).square().sum().backward()
            for weight in model.parameters():
                weight.data -= (0.5 if reset else 0.02) * weight.grad
            if reset:
                model.zero_grad()

    finding = diverged(train)
    assert finding.step > 2 and finding.divergence.layer in ("body", "last")
    assert ("never reset" in finding.headline) != reset


def test_backward_passes_that_train_nothing_are_no_steps():
    model = Regressor()
    with whynan.trace() as trace:
        for _ in range(3):
            regression(model).backward()
    assert (trace.history.steps, trace.history.series) == (0, ())


@pytest.mark.parametrize(
    ("size", "dtype", "rate"),
    [(2e5, torch.float32, 0.01), (3e3, torch.float32, 0.01), (1, torch.float16, 1.1)],
)
def test_a_divergence_that_soon_runs_out_of_range(size, dtype, rate):
    def train():
        model = torch.nn.Linear(8, 1, dtype=dtype)
        optimizer = torch.optim.SGD(model.parameters(), rate)
        for _ in range(300):
            x = size * torch.randn(32, 8, dtype=dtype)
            optimizer.zero_grad()
            F.mse_loss(model(x), 4 * x[:, :1]).backward()
            optimizer.step()

    assert diverged(train).step < 30


def test_activations_that_grew_while_the_model_learned_are_not_the_onset():
    def train():
        model = Regressor()
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        for step in range(1000):
            optimizer.param_groups[0]["lr"] = 0.01 * 2 ** (step // 20)
            x = torch.randn(32, 8)
            optimizer.zero_grad()
            F.cross_entropy(model(x), x[:, :2].argmax(1)).backward()
            optimizer.step()

    assert diverged(train).divergence.onset > 100


def test_momentum_that_never_fades():
    def train():
        model = Regressor()
        optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=1.5)
        for _ in range(1000):
            optimizer.zero_grad()
            regression(model).backward()
            optimizer.step()

    assert "momentum below 1" in diverged(train).fix.text
