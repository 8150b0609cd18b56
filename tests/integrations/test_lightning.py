"""The callback for Lightning."""

import copy
import csv
import functools
import pickle

import pytest
import torch
from framework_runs import ORIGIN, rows
from torch import nn
from torch.utils.data import DataLoader
from watched_runs import Net, assert_identical, line_of

import whynan

lightning = pytest.importorskip("lightning.pytorch")

from whynan.integrations.lightning import WatchCallback  # noqa: E402

pytestmark = [pytest.mark.usefixtures("left_as_it_was"), pytest.mark.filterwarnings("ignore")]


class Steps:
    def __init__(self, optimizer=torch.optim.Adam):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.make_optimizer = Net(), optimizer

    def training_step(self, batch, batch_idx):
        self.log("batches", 1.0, on_step=False, on_epoch=True, reduce_fx="sum", batch_size=1)
        return self.net(**batch).float().square().mean()

    def configure_optimizers(self):
        return self.make_optimizer(self.parameters(), lr=0.01)


class Model(Steps, lightning.LightningModule):
    pass


class Snapshots(lightning.Callback):
    def __init__(self):
        self.after = {}

    def on_train_batch_end(self, trainer, module, *args):
        self.after.setdefault(trainer.global_step, state_of(trainer))


def state_of(trainer):
    return copy.deepcopy((trainer.lightning_module.state_dict(), trainer.optimizers[0].state_dict()["state"]))


def make(*callbacks, package=lightning, scale=None, **arguments):
    defaults = {"max_epochs": 1, "logger": False, "accelerator": "cpu", "enable_checkpointing": False}
    if scale:  # on the CPU, Lightning would turn "16-mixed" into "bf16-mixed"
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        defaults["plugins"] = [package.plugins.MixedPrecision("16-mixed", "cpu", scaler)]
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    return package.Trainer(callbacks=list(callbacks), **quiet, **{**defaults, **arguments})


def failure_of(trainer, model, data, **loading):
    with pytest.raises(whynan.NonFiniteError) as raised:
        trainer.fit(model, DataLoader(data, 4, **loading))
    return raised.value.finding


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"accumulate_grad_batches": 3, "precision": "bf16-mixed", "gradient_clip_val": 1},
        {"scale": 2.0**19},
    ],
)
def test_a_healthy_training_is_bit_identical(arguments):
    callback = WatchCallback()
    plain, watched = make(max_epochs=2, **arguments), make(callback, max_epochs=2, **arguments)
    for trainer in (plain, watched):
        trainer.fit(Model(), DataLoader(rows(28), 4, shuffle=True))
    assert_identical(state_of(watched), state_of(plain))
    assert (callback.findings, callback.skipped) == ([], 0)
    assert callback.history.steps == watched.global_step


@pytest.mark.parametrize(
    ("bad", "arguments", "step"),
    [
        (13, {}, 3),
        (13, {"precision": "bf16-mixed"}, 3),
        (13, {"scale": 64.0}, 3),
        (13, {"accumulate_grad_batches": 3}, 1),
        (21, {"accumulate_grad_batches": 3, "scale": 64.0, "gradient_clip_val": 1}, 1),
        (25, {"accumulate_grad_batches": 3}, 2),
    ],
)
def test_a_bad_step_is_vetoed_and_explained(bad, arguments, step):
    callback, snapshots = WatchCallback(), Snapshots()
    trainer = make(callback, snapshots, **arguments)
    finding = failure_of(trainer, Model(), rows(28, bad=[bad]))
    assert (line_of(finding.origin), finding.cause, finding.step) == (ORIGIN, "domain", step)
    assert finding.samples.indices == (str(bad),)
    assert callback.findings == [finding]
    assert_identical(state_of(trainer), snapshots.after[step])


def test_a_corrupt_sample_is_named_among_shuffled_ones_from_a_worker():
    finding = failure_of(make(WatchCallback()), Model(), rows(28, corrupt=[17]), shuffle=True, num_workers=1)
    assert finding.headline.startswith("batch['x'] already held NaN")
    assert finding.samples.indices == ("17",)


@pytest.mark.parametrize("arguments", [{}, {"accumulate_grad_batches": 2}, {"scale": 64.0}])
def test_skip_drops_whole_steps_and_the_replay_is_counted_nowhere(arguments, capsys):
    callback, snapshots = WatchCallback(on_failure="skip"), Snapshots()
    trainer = make(callback, snapshots, profiler="simple", **arguments)
    trainer.fit(Model(), DataLoader(rows(48, bad=[9, 33]), 4))
    accumulate = trainer.accumulate_grad_batches
    for step in (2 // accumulate, 8 // accumulate):
        assert_identical(snapshots.after[step + 1], snapshots.after[step])
    assert (callback.skipped, len(callback.findings)) == (2, 1)
    assert (trainer.global_step, trainer.callback_metrics["batches"]) == (12 // accumulate, 12)
    assert capsys.readouterr().err.count("[domain]") == 1


def test_the_replay_sees_the_step_count_that_the_batch_saw():
    class Annealed(Model):
        def training_step(self, batch, batch_idx):
            return self.net(**batch).mean() / (self.global_step - 3)

    finding = failure_of(make(WatchCallback()), Annealed(), rows(28))
    assert (finding.cause, finding.step) == ("divide-by-zero", 3)


def test_an_optimizer_that_calls_its_closure_again_and_again():
    model = Model(functools.partial(torch.optim.LBFGS, max_iter=3))
    assert line_of(failure_of(make(WatchCallback()), model, rows(16, bad=[9])).origin) == ORIGIN


class Adversarial(Model):
    def __init__(self):
        super().__init__()
        self.critic, self.automatic_optimization = nn.Linear(4, 1), False

    def training_step(self, batch):
        losses = lambda: self.critic(batch["x"]).square().mean(), lambda: self.net(**batch).square().mean()
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(loss())
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in (self.critic, self.net)]


def test_manual_optimization_with_two_toggled_optimizers():
    callback, model = WatchCallback(on_failure="skip"), Adversarial()
    trainer = make(callback, profiler="simple")
    trainer.fit(model, DataLoader(rows(20, bad=[9]), 4))
    assert [line_of(finding.origin) for finding in callback.findings] == [ORIGIN]
    assert all(parameter.requires_grad and parameter.isfinite().all() for parameter in model.parameters())
    assert [int(next(iter(each.state.values()))["step"]) for each in trainer.optimizers] == [5, 4]
    assert trainer.global_step == 10


class Checked(Model):
    def training_step(self, batch):
        return nn.functional.binary_cross_entropy(self.net(**batch).sigmoid(), torch.ones(4))


def test_an_exception_that_a_nan_provokes_is_explained_or_skipped():
    finding = failure_of(make(WatchCallback()), Checked(), rows(16, bad=[9]))
    assert (line_of(finding.origin), finding.symptom.kind) == (ORIGIN, "exception")
    trainer = make(callback := WatchCallback(on_failure="skip"))
    trainer.fit(Checked(), DataLoader(rows(16, bad=[9]), 4))
    assert (callback.skipped, trainer.global_step) == (1, 3)


def test_the_modules_own_exception_is_left_alone():
    class Broken(Model):
        def training_step(self, batch):
            return batch["absent"]

    with pytest.raises(KeyError, match="absent"):
        make(WatchCallback()).fit(Broken(), DataLoader(rows(8), 4))


def test_a_step_that_draws_its_own_batches_is_vetoed_and_not_replayed():
    class Drawing(Model):
        def training_step(self, dataloader_iter):
            return self.net(**next(dataloader_iter)[0]).square().mean()

    model = Drawing()
    finding = failure_of(make(WatchCallback()), model, rows(16, bad=[9]))
    assert (finding.origin, finding.step) == (None, 2)
    assert "dataloader_iter" in finding.explanation
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_the_history_goes_to_the_loggers(tmp_path):
    logger = lightning.loggers.CSVLogger(tmp_path)
    trainer = make(WatchCallback(on_failure="skip"), logger=logger, log_every_n_steps=2)
    trainer.fit(Model(), DataLoader(rows(24, bad=[9]), 4))
    with open(logger.experiment.metrics_file_path) as file:
        table = list(csv.DictReader(file))
    skipped = [(row["step"], row["whynan/skipped"]) for row in table if row["whynan/skipped"]]
    assert skipped == [("1", "0"), ("3", "1"), ("5", "1")]
    assert any(row["whynan/gradient/net.body.0"] for row in table)


def test_the_package_pytorch_lightning_takes_the_same_callback():
    other = pytest.importorskip("pytorch_lightning")
    model = type("Model", (Steps, other.LightningModule), {})()
    assert (
        line_of(failure_of(make(WatchCallback(), package=other), model, rows(16, bad=[9])).origin) == ORIGIN
    )


def test_a_used_callback_can_be_pickled_for_a_spawned_process():
    make(callback := WatchCallback(on_failure="skip")).fit(Model(), DataLoader(rows(8), 4))
    make(twin := pickle.loads(pickle.dumps(callback))).fit(Model(), DataLoader(rows(8, bad=[5]), 4))
    assert (callback.skipped, twin.skipped) == (0, 1)
