"""The warnings that come ahead of a failure, and the runs that must bring none."""

import pytest
import torch
from regression_runs import TwoLayers, regression, watched
from torch.nn import functional as F

from whynan.torch_internals.autograd import CAN_READ_SAVED


@pytest.mark.parametrize(("lr", "reset"), [(0.3, True), (5.0, True), (0.01, False)])
def test_one_warning_comes_early_with_a_fair_forecast(lr, reset, capsys):
    history = regression(lr=lr, steps=1000, reset=reset).history
    (alert,) = history.alerts
    left = history.steps - alert.step
    assert history.steps < 1000
    assert left > history.steps / 2
    assert left / 2 < alert.steps_left < left * 2
    assert ("not reset" in alert.text) == (not reset)
    assert capsys.readouterr().err.count(alert.text) == 1


@pytest.mark.parametrize(
    "trouble",
    [
        {"lr": lambda step: 0.003 * min(step / 100, 1)},
        {"lr": lambda step: 0.2 if 50 <= step < 54 else 0.001},
        {"lr": 1e-7, "scale": lambda step: 1e4 if step == 50 else 1},
        {"lr": 1e-12, "scale": lambda step: 10 ** (step - 50) if 50 < step < 57 else 1},
    ],
    ids=["warm-up", "a burst of the rate", "an outlier", "outliers that mount"],
)
def test_trouble_that_passes_brings_no_warning(trouble):
    history = regression(steps=150, **trouble).history
    assert (history.steps, history.alerts) == (150, ())


def test_weights_and_gradients_may_grow_to_fit_large_targets():
    torch.manual_seed(0)
    model, x = TwoLayers(), torch.randn(16, 8)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.2)
    history = watched(model, optimizer, lambda step: F.mse_loss(model(x), 1e4 * x[:, :2]), 150).history
    assert model(x).abs().max() > 1e4
    assert (history.steps, history.alerts) == (150, ())


@pytest.mark.skipif(not CAN_READ_SAVED, reason="this torch hides saved tensors' hooks")
def test_the_forecast_ends_with_float16_under_autocast():
    model, x = torch.nn.Linear(1, 1, bias=False), torch.ones(4, 1)
    torch.nn.init.ones_(model.weight)

    def loss_at(step):
        with torch.autocast("cpu", torch.float16):
            output = model(x)
        return -output.relu().float().square().mean()

    history = watched(model, torch.optim.SGD(model.parameters(), lr=0.1), loss_at, 200).history
    alert = history.alerts[0]
    assert alert.steps_left == pytest.approx(history.steps - alert.step, rel=0.3)


@pytest.mark.skipif(not CAN_READ_SAVED, reason="this torch hides saved tensors' hooks")
@pytest.mark.parametrize(
    ("dtype", "bias", "masked", "warned"),
    [
        (torch.float16, 3e4, False, True),
        (torch.float16, 3e3, False, False),
        (torch.float16, 1.0, True, False),
        (torch.bfloat16, 3e4, False, False),
    ],
)
def test_short_float16_headroom_is_announced_once(dtype, bias, masked, warned, capsys):
    model = TwoLayers()
    torch.nn.init.constant_(model.last.bias, bias)

    def loss_at(step):
        with torch.autocast("cpu", dtype):
            output = model(torch.ones(2, 8))
        if masked:
            output = output.masked_fill(torch.tensor([True, False]), -5e4)
        return output.float().logsumexp(1).mean()

    assert watched(model, torch.optim.SGD(model.parameters(), lr=0), loss_at, 3).history.steps == 3
    text = capsys.readouterr().err
    assert text.count("at step 0: the activation at or just after last has reached 30,000") == warned
    assert text.count("\n") == warned
