"""The callback for the Hugging Face Trainer."""

import copy

import pytest
import torch
from framework_runs import ORIGIN, rows
from torch import nn
from watched_runs import Net, assert_identical, line_of

import whynan

transformers = pytest.importorskip("transformers")

from whynan.integrations.transformers import WatchCallback  # noqa: E402

pytestmark = [pytest.mark.usefixtures("left_as_it_was"), pytest.mark.filterwarnings("ignore:.*pin_memory")]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def forward(self, x, shift):
        return {"loss": self.net(x, shift).float().square().mean()}


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *args):
        return torch.utils.data.SequentialSampler(self.train_dataset)


class Snapshots(transformers.TrainerCallback):
    """The weights, buffers and optimizer state after each step."""

    def __init__(self):
        self.after = {}

    def on_step_end(self, args, state, control, model, optimizer, **kwargs):
        self.after[state.global_step] = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))


@pytest.fixture
def make(tmp_path):
    def make(data, *callbacks, model=Model, kind=InOrder, scaler=None, **arguments):
        defaults = {
            "per_device_train_batch_size": 4,
            "num_train_epochs": 1,
            "learning_rate": 0.01,
            "save_strategy": "no",
            "report_to": [],
            "disable_tqdm": True,
            "use_cpu": True,
        }
        torch.manual_seed(0)
        args = transformers.TrainingArguments(tmp_path, **{**defaults, **arguments})
        trainer = kind(model(), args, train_dataset=data, callbacks=list(callbacks))
        if scaler:  # Accelerate makes one only for an accelerator
            trainer.accelerator.state._mixed_precision = "fp16"
            trainer.accelerator.native_amp, trainer.accelerator.scaler = True, scaler
        return trainer

    return make


def failure_of(trainer):
    with pytest.raises(whynan.NonFiniteError) as raised:
        trainer.train()
    return raised.value.finding


@pytest.mark.parametrize("arguments", [{}, {"gradient_accumulation_steps": 3, "bf16": True}])
def test_a_healthy_training_is_bit_identical(make, arguments):
    arguments = {**arguments, "kind": transformers.Trainer, "num_train_epochs": 2, "logging_steps": 2}
    callback = WatchCallback()
    (plain := make(rows(28), **arguments)).train()
    (watched := make(rows(28), callback, **arguments)).train()
    assert_identical(watched.model.state_dict(), plain.model.state_dict())
    assert watched.state.log_history[:-1] == plain.state.log_history[:-1]
    assert callback.findings == []
    assert callback.history.steps == watched.state.global_step
    assert "training_step" not in vars(watched)


@pytest.mark.parametrize(
    ("bad", "arguments", "step"),
    [
        (13, {}, 3),
        (13, {"bf16": True}, 3),
        (13, {"gradient_accumulation_steps": 3}, 1),
        (21, {"gradient_accumulation_steps": 3}, 1),
        (25, {"gradient_accumulation_steps": 3, "max_steps": 3}, 2),
        (13, {"dataloader_num_workers": 1}, 3),
    ],
)
def test_a_bad_step_is_vetoed_and_explained(make, bad, arguments, step):
    callback, snapshots = WatchCallback(), Snapshots()
    trainer = make(rows(28, bad=[bad]), callback, snapshots, **arguments)
    finding = failure_of(trainer)
    assert (line_of(finding.origin), finding.origin.module) == (ORIGIN, "net")
    assert (finding.cause, finding.step) == ("domain", step)
    assert finding.samples.indices == (str(bad),)
    assert callback.findings == [finding]
    now = trainer.model.state_dict(), trainer.optimizer.state_dict()["state"]
    assert_identical(now, snapshots.after[step])
    assert "training_step" not in vars(trainer)


def test_a_corrupt_sample_is_named_among_shuffled_ones(make):
    finding = failure_of(make(rows(28, corrupt=[17]), WatchCallback(), kind=transformers.Trainer))
    assert finding.headline.startswith("inputs['x'] already held NaN")
    assert finding.samples.indices == ("17",)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("scaled", [False, True])
def test_skip_drops_whole_steps_and_trains_on(make, capsys, accumulate, scaled):
    callback, snapshots = WatchCallback(on_failure="skip"), Snapshots()
    trainer = make(
        rows(48, bad=[9, 33]),
        callback,
        snapshots,
        gradient_accumulation_steps=accumulate,
        scaler=torch.amp.GradScaler("cpu", init_scale=64.0) if scaled else None,
    )
    trainer.train()
    changed = [
        step - 1
        for step in snapshots.after
        if step == 1 or str(snapshots.after[step]) != str(snapshots.after[step - 1])
    ]
    assert set(range(12 // accumulate)) - set(changed) == {2 // accumulate, 8 // accumulate}
    assert (callback.skipped, len(callback.findings)) == (2, 1)
    assert capsys.readouterr().err.count("[domain]") == 1
    assert all(value.isfinite().all() for value in trainer.model.state_dict().values())


def test_the_overflows_that_a_scaler_absorbs_are_no_failure(make):
    callback, scaler = WatchCallback(), torch.amp.GradScaler("cpu", init_scale=2.0**19)
    make(rows(48), callback, scaler=scaler).train()
    assert scaler.get_scale() < 2.0**19
    assert (callback.findings, callback.skipped) == ([], 0)


class Checked(Model):
    def forward(self, x, shift):
        chances = self.net(x, shift).float().sigmoid()
        with torch.autocast("cpu", enabled=False):
            return {"loss": nn.functional.binary_cross_entropy(chances, torch.ones_like(chances))}


def test_an_exception_that_a_nan_provokes_is_explained(make):
    finding = failure_of(make(rows(16, bad=[9]), WatchCallback(), model=Checked))
    assert (line_of(finding.origin), finding.symptom.kind) == (ORIGIN, "exception")


@pytest.mark.parametrize("scaled", [False, True])
def test_such_an_exception_can_be_skipped(make, scaled):
    callback = WatchCallback(on_failure="skip")
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0) if scaled else None
    trainer = make(
        rows(32, bad=[1, 21]), callback, model=Checked, gradient_accumulation_steps=2, scaler=scaler
    )
    trainer.train()
    assert (callback.skipped, trainer.state.global_step) == (2, 4)
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {2}


@pytest.mark.parametrize("event", ["on_pre_optimizer_step", "on_substep_end"])
def test_an_exception_between_its_own_calls_leaves_no_hook(make, event):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    other, callback = transformers.TrainerCallback(), WatchCallback()
    setattr(other, event, interrupt)
    trainer = make(rows(16, bad=[9]), other, callback, gradient_accumulation_steps=2)
    backward = torch.autograd.backward
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert torch.autograd.backward is backward
    trainer.remove_callback(other)
    assert line_of(failure_of(trainer).origin) == ORIGIN


def test_steps_count_on_from_a_checkpoint(make, tmp_path):
    make(rows(28), WatchCallback(), save_strategy="steps", save_steps=2).train()
    with pytest.raises(whynan.NonFiniteError) as raised:
        make(rows(28, bad=[21]), WatchCallback()).train(str(tmp_path / "checkpoint-4"))
    assert (raised.value.finding.step, raised.value.finding.samples.indices) == (5, ("21",))


def test_the_history_goes_to_the_loggers_and_not_to_the_console(make, tmp_path, capsys):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    sent = []
    callback = WatchCallback(on_failure="skip", writer=lambda scalars, step: sent.append(step))
    make(rows(28, bad=[13]), callback, report_to=["tensorboard"], logging_steps=1).train()
    log = events.EventAccumulator(str(next(tmp_path.rglob("events.*")).parent)).Reload()
    assert [(each.step, each.value) for each in log.Scalars("train/whynan/skipped")][2:4] == [(3, 0), (4, 1)]
    ours, theirs = (log.Scalars(tag)[0] for tag in ("train/whynan/loss", "train/loss"))
    assert (ours.step, ours.value) == (
        theirs.step,
        pytest.approx(theirs.value, abs=1e-4),
    )  # Trainer may round.
    assert "train/whynan/gradient/net.body.0" in log.Tags()["scalars"]
    assert sent
    assert "whynan" not in capsys.readouterr().out


def test_a_bad_option_is_refused_at_once():
    with pytest.raises(ValueError, match="on_failure"):
        WatchCallback(on_failure="warn")
