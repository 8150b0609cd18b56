import pytest
import torch
from recorded_runs import HAS_ACTIVATIONS, Regressor, recorded_run, recorded_step
from torch.nn import functional as F

from whynan.recording.recorder import Recorder


@pytest.mark.parametrize(("lr", "reset"), [(0.3, True), (5.0, True), (0.01, False)])
def test_one_warning_comes_early_with_a_fair_forecast(lr, reset):
    history, (alert,) = recorded_run(lr=lr, steps=1000, reset=reset)
    left = history.steps - alert.step
    assert history.steps < 1000
    assert left > history.steps / 2
    assert left / 2.5 < alert.steps_left < left * 2.5
    assert ("not reset" in alert.text) == (not reset)
    assert history.alerts == (alert,)


@pytest.mark.parametrize(
    "trouble",
    [
        {"schedule": lambda step: 0.003 * min(step / 100, 1)},
        {"schedule": lambda step: 0.2 if 50 <= step < 54 else 0.001},
        {"scale": lambda step: 1e4 if step == 50 else 1, "schedule": lambda step: 1e-7},
        {"scale": lambda step: 10 ** (step - 50) if 50 < step < 57 else 1, "schedule": lambda step: 1e-12},
    ],
    ids=["warm-up", "a burst of the rate", "an outlier", "outliers that mount"],
)
def test_trouble_that_passes_brings_no_warning(trouble):
    history, alerts = recorded_run(lr=0.001, steps=150, **trouble)
    assert (history.steps, alerts) == (150, [])


def test_activations_may_grow_to_fit_large_targets(capsys):
    torch.manual_seed(0)
    model = Regressor()
    optimizer, recorder = torch.optim.Adam(model.parameters(), lr=0.2), Recorder([model])
    for _ in range(150):
        x = torch.randn(16, 8)
        optimizer.zero_grad()
        recorded_step(recorder, optimizer, F.mse_loss(output := model(x), 1e4 * x[:, :2]))
    assert output.abs().max() > 1e4
    assert capsys.readouterr().err == ""


@pytest.mark.skipif(not HAS_ACTIVATIONS, reason="this torch hides saved tensors' hooks")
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
    model = Regressor()
    torch.nn.init.constant_(model.last.bias, bias)
    optimizer, recorder = torch.optim.SGD(model.parameters(), lr=0), Recorder([model])
    for _ in range(3):
        with torch.autocast("cpu", dtype):
            output = model(torch.ones(2, 8))
        if masked:
            output = output.masked_fill(torch.tensor([True, False]), -5e4)
        assert recorded_step(recorder, optimizer, output.float().logsumexp(1).mean())
    text = capsys.readouterr().err
    assert text.count("headroom is short at step 0: the activation of last has reached 30,000") == warned
    assert text.count("\n") == warned
