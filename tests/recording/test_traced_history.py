import copy
import json
import subprocess
import sys

import pytest
import torch
from recorded_runs import HAS_ACTIVATIONS, Regressor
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


def unscaled_fit():
    x = torch.linspace(0, 100, 20)
    return lambda weight: (weight * x - 3 * x).square().mean()


def descent_by_autograd_grad(loss_at, weight):
    while True:
        weight.data -= 0.01 * torch.autograd.grad(loss_at(weight), weight)[0]


def descent_by_new_leaves(loss_at, weight):
    while True:
        loss_at(weight).backward()
        weight = (weight - 0.01 * weight.grad).detach().requires_grad_()


def differentiable_descent(loss_at, weight):
    torch.optim.Adam([weight])
    while True:
        weight = weight - 0.01 * torch.autograd.grad(loss_at(weight), weight, create_graph=True)[0]


@pytest.mark.parametrize("descend", [descent_by_autograd_grad, descent_by_new_leaves, differentiable_descent])
def test_gradient_steps_that_no_optimizer_takes(descend):
    finding = diverged(lambda: descend(unscaled_fit(), torch.ones(1, requires_grad=True)))
    curvature = 2 * torch.linspace(0, 100, 20).square().mean().item()
    assert finding.divergence.rate == pytest.approx((1 - 0.01 * curvature) ** 2, rel=1e-3)
    assert "test_traced_history.py" in finding.explanation


def test_a_slow_inner_loop_keeps_its_start():
    def train():
        weight = torch.ones(1, requires_grad=True)
        while True:
            weight.data -= 1.05 * torch.autograd.grad(weight.square().sum(), weight)[0]

    assert "from 1 at pass 0" in diverged(train).explanation


def test_ever_higher_derivatives_are_no_descent():
    with pytest.raises(whynan.NonFiniteError) as caught, whynan.trace():
        x = torch.ones((), requires_grad=True)
        derivative = (1e4 * x).sin()
        while True:
            (derivative,) = torch.autograd.grad(derivative, x, create_graph=True)
    assert caught.value.finding.cause == "overflow"


def test_lbfgs_that_diverges_within_one_step():
    def train():
        weight = torch.ones(1, requires_grad=True)
        optimizer = torch.optim.LBFGS([weight], lr=100)

        def closure():
            optimizer.zero_grad()
            (loss := weight.square().sum()).backward()
            return loss

        optimizer.step(closure)

    assert "line_search_fn" in diverged(train).fix.text


@pytest.mark.parametrize("renew", [lambda model: model, copy.deepcopy], ids=["same model", "a copy"])
def test_an_optimizer_made_anew_in_each_round_has_one_history(renew):
    def train():
        model = Regressor()
        while True:
            model = renew(model)
            optimizer = torch.optim.SGD(model.parameters(), 0.5)
            optimizer.zero_grad()
            regression(model).backward()
            optimizer.step()

    finding = diverged(train)
    assert finding.divergence.onset < 3 and finding.divergence.layer in ("body", "last")


def test_twin_networks_from_one_line_keep_their_own_histories():
    with whynan.trace() as trace:
        models = [Regressor(), Regressor()]
        for model, optimizer in 2 * [(each, torch.optim.SGD(each.parameters())) for each in models]:
            regression(model).backward()
            optimizer.step()
    assert len(trace.history.optimizers) == 2


def test_gradients_that_are_reset_once_an_epoch():
    def train():
        model = Regressor()
        optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
        for step in range(1000):
            if step % 16 == 0:
                optimizer.zero_grad()
            regression(model).backward()
            optimizer.step()

    finding = diverged(train)
    assert "not always reset" in finding.headline
    assert [related.source.strip() for related in finding.related] == ["regression(model).backward()"]
    assert "zero_grad" not in " ".join(finding.divergence.ruled_out)


def test_another_fault_is_told_of_a_missing_zero_grad():
    with pytest.raises(whynan.NonFiniteError, match="zero_grad") as caught, whynan.trace():
        weight = torch.ones(1, requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.02)
        while True:
            weight.sqrt().backward()
            optimizer.step()
    assert caught.value.finding.cause == "domain"


@pytest.mark.parametrize(
    ("inputs", "targets", "settings", "advice"),
    [
        (2000, 1, {"lr": 0.01}, "Normalise the inputs, or lower"),
        (1, 1e5, {"lr": 5}, "Scale the targets"),
        (1, 1, {"lr": 0.01, "weight_decay": 500}, "Lower the weight decay"),
    ],
)
def test_the_advice_names_the_likelier_fault_and_a_rate_that_works(inputs, targets, settings, advice):
    def train(divisor=1):
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), **settings | {"lr": settings["lr"] / divisor})
        for _ in range(100):
            x = torch.rand(16, 2)
            optimizer.zero_grad()
            (loss := F.mse_loss(model(inputs * x), targets * x[:, :1])).backward()
            optimizer.step()
        return loss

    finding = diverged(train)
    assert finding.fix.text.startswith(advice) or not HAS_ACTIVATIONS
    assert train(finding.divergence.lr_divisor) < max(inputs, targets) ** 2


def test_of_two_adversaries_the_one_whose_weights_grew_first_is_blamed():
    def train():
        forger, critic = torch.nn.Linear(8, 8), Regressor()
        forging = torch.optim.SGD(forger.parameters(), 0.01)
        judging = torch.optim.SGD(critic.parameters(), 0.6)
        while True:
            forging.zero_grad()
            (critic(forger(torch.randn(16, 8))) - 1).square().mean().backward()
            forging.step()
            judging.zero_grad()
            fake, real = critic(forger(torch.randn(16, 8))), critic(torch.randn(16, 8) + 3)
            (fake.square() + (real - 1).square()).mean().backward()
            judging.step()

    finding = diverged(train)
    assert finding.divergence.layer in ("body", "last") and "it was 0.6" in finding.fix.text


def fit_a_stack(depth, size, rate, after_step=lambda model, x: None):
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(depth)))
    optimizer, x = torch.optim.SGD(model.parameters(), rate), size * torch.randn(64, 4)
    for _ in range(50):
        optimizer.zero_grad()
        F.mse_loss(model(x), x).backward()
        optimizer.step()
        after_step(model, x)


def test_a_runaway_of_two_updates():
    assert diverged(lambda: fit_a_stack(7, 10, 10)).step == 2


def test_one_ruinous_update_is_measured_though_no_step_follows_it():
    torch.manual_seed(0)
    with pytest.raises(whynan.NonFiniteError, match="The update of step 0 was") as caught, whynan.trace():
        fit_a_stack(2, 1e5, 0.1)
    assert (caught.value.finding.cause, caught.value.finding.step) == ("overflow", 1)


def test_a_divergence_that_overflows_at_several_lines_is_one_finding(capsys):
    torch.manual_seed(0)
    with whynan.trace(on_failure="warn") as trace:
        fit_a_stack(1, 10, 1, lambda model, x: model(x).square().sum().item())
    assert [finding.cause for finding in trace.findings] == ["divergence"]
    assert capsys.readouterr().err.count("[divergence]") == 1


def test_a_recurrence_diverges_before_its_weights_have_doubled():
    def train():
        cell, head = torch.nn.RNN(2, 32, nonlinearity="relu", batch_first=True), torch.nn.Linear(32, 1)
        optimizer = torch.optim.Adam([*cell.parameters(), *head.parameters()], 0.1)
        for _ in range(10):
            x = torch.rand(16, 120, 2)
            optimizer.zero_grad()
            F.mse_loss(head(cell(x)[0][:, -1]), x[:, :, :1].sum(1)).backward()
            optimizer.step()

    assert diverged(train).divergence.layer is not None
