"""`whynan run --watch`, on programs that never mention whynan."""

import contextlib
import itertools
import json
import subprocess
import sys

import pytest
import torch
from framework_runs import ORIGIN, rows
from torch import nn
from torch.utils.data import DataLoader
from watched_runs import assert_identical, line_of, make, state_of

import whynan
from whynan.cli import main
from whynan.integrations.attaching import Attachment
from whynan.session.options import Options
from whynan.session.session import Session

pytestmark = [pytest.mark.usefixtures("left_as_it_was"), pytest.mark.filterwarnings("ignore")]


@contextlib.contextmanager
def attached(on_failure="raise"):
    session = Session(Options(on_failure=on_failure, from_command_line=True))
    with Attachment(session, others_train=lambda: False):
        yield session


def update(model, optimizer, *batches):
    optimizer.zero_grad()
    sum(model(**batch).square().mean() for batch in batches).backward()
    optimizer.step()


def evaluate(model):
    with torch.no_grad():
        for batch in DataLoader(rows(8), 4):
            model.eval()(**batch)
    model.train()


def epochs(loader, model, optimizer):
    for _ in range(2):
        for batch in loader:
            update(model, optimizer, batch)
        evaluate(model)


def with_a_progress_bar(loader, model, optimizer):
    for _, batch in enumerate(pytest.importorskip("tqdm").tqdm(loader, disable=False)):
        update(model, optimizer, batch)


def by_next(loader, model, optimizer):
    batches = iter(loader)
    for _ in range(10):
        if (batch := next(batches, None)) is None:
            batches = iter(loader)
            batch = next(batches)
        update(model, optimizer, batch)


def through_a_generator(loader, model, optimizer):
    def forever():
        while True:
            yield from loader

    for batch in itertools.islice(forever(), 10):
        update(model, optimizer, batch)


def zipped(loader, model, optimizer):
    for pair in zip(DataLoader(rows(28), 4), loader, strict=True):
        update(model, optimizer, *pair)


def evaluating_midway(loader, model, optimizer):
    for batch in loader:
        update(model, optimizer, batch)
        evaluate(model)


def accumulating(loader, model, optimizer):
    for count, batch in enumerate(loader, 1):
        model(**batch).square().mean().backward()
        if count % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()


def accelerated(loader, model, optimizer):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    epochs(*accelerator.prepare(loader, model, optimizer))


def under_trainer(loader, model, optimizer):
    transformers = pytest.importorskip("transformers")

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(loader)

        def compute_loss(self, model, inputs, **options):
            return model(**inputs).square().mean()

    args = transformers.TrainingArguments(num_train_epochs=1, save_strategy="no", report_to=[], use_cpu=True)
    Trainer(model, args, train_dataset=loader.dataset, optimizers=(optimizer, None)).train()


def under_lightning(loader, model, optimizer):
    lightning = pytest.importorskip("lightning.pytorch")

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.net(**batch).square().mean()

        def configure_optimizers(self):
            return optimizer

    (module := Module()).net = model
    lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, accelerator="cpu").fit(
        module, loader
    )


every_loop = pytest.mark.parametrize(
    "loop",
    [
        epochs,
        with_a_progress_bar,
        by_next,
        through_a_generator,
        zipped,
        evaluating_midway,
        accumulating,
        accelerated,
        under_trainer,
        under_lightning,
    ],
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def train(loop, **faults):
    model, optimizer = make()
    loop(DataLoader(rows(28, **faults), 4), model, optimizer)
    return state_of(model, optimizer)


@every_loop
def test_a_healthy_training_is_watched_and_bit_identical(loop):
    plain = train(loop)
    with attached() as attachment:
        watched = train(loop)
    assert_identical(watched, plain)
    assert (attachment.findings, attachment.notes) == ([], [])
    assert attachment.history.steps == int(plain[1][0]["step"])


@every_loop
def test_a_bad_step_is_replayed_and_explained(loop):
    with pytest.raises(whynan.NonFiniteError) as raised, attached():
        train(loop, bad=[13])
    finding = raised.value.finding
    assert (line_of(finding.origin), finding.cause) == (ORIGIN, "domain")
    assert finding.step == (1 if loop is accumulating else 3)
    if loop is not zipped:
        assert finding.samples.indices == ("13",)


@every_loop
def test_a_bad_step_can_be_skipped(loop):
    with attached("skip") as attachment:
        weights, _ = train(loop, bad=[13])
    assert all(value.isfinite().all() for value in weights.values())
    assert attachment.notes == [f"skipped {'2 steps' if loop in (epochs, accelerated) else '1 step'} in all."]


def test_advice_is_spelled_as_a_flag(capsys):
    with pytest.raises(whynan.NonFiniteError) as raised, attached("skip"):
        train(epochs, bad=range(28))
    assert "With --on-failure raise it is explained" in capsys.readouterr().err
    assert any("the limit of --on-failure skip" in note for note in raised.value.finding.notes)


def test_the_last_batch_of_the_last_epoch_is_replayed():
    with pytest.raises(whynan.NonFiniteError) as raised, attached():
        train(evaluating_midway, bad=[27])
    assert (line_of(raised.value.finding.origin), raised.value.finding.step) == (ORIGIN, 6)


def test_a_second_model_is_watched_in_its_turn():
    with pytest.raises(whynan.NonFiniteError) as raised, attached():
        train(epochs)
        train(epochs, bad=[13])
    assert line_of(raised.value.finding.origin) == ORIGIN


def test_a_loop_that_breaks_is_told_what_was_seen():
    def breaking(loader, model, optimizer):
        for batch in itertools.islice(loader, 4):
            update(model, optimizer, batch)

    with attached() as attachment:
        weights, _ = train(breaking, bad=[13])
    (finding,) = attachment.findings
    assert (finding.origin, finding.step) == (None, 3)
    assert weights["body.0.weight"].isfinite().all()


def test_a_program_that_watches_itself_is_left_to_it():
    def watching(loader, model, optimizer):
        for batch in whynan.watch(loader, model, optimizer, on_failure="skip"):
            update(model, optimizer, batch)

    with attached() as attachment:
        train(watching, bad=[13])
    assert attachment.notes == ["skipped 1 step in all."]


def test_it_says_early_and_once_that_it_has_nothing_to_attach_to(capsys):
    with attached():
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(30):
            optimizer.step()
        assert capsys.readouterr().err.count("found nothing to attach to") == 1
    assert capsys.readouterr().err == ""


def classify(batches):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    for x in batches:
        nn.functional.binary_cross_entropy(model(x).sigmoid(), torch.ones_like(x)).backward()
        optimizer.step()


@pytest.mark.parametrize("bad", [1, 5])
def test_an_exception_after_a_bad_batch_names_its_samples(bad):
    data = torch.ones(8, 1).index_fill(0, torch.tensor(bad), torch.nan)
    with pytest.raises(RuntimeError, match="between 0 and 1"), attached() as attachment:
        classify(DataLoader(data, 2))
    (note,) = attachment.notes
    assert f"batch already held NaN, in row 1 of the batch (dataset index {bad})" in note


def test_an_exception_in_a_loop_that_was_never_watched_is_told_so():
    with pytest.raises(RuntimeError, match="between 0 and 1"), attached() as attachment:
        classify(torch.tensor([[1.0], [torch.nan]]))
    (note,) = attachment.notes
    assert "found nothing to attach to" in note


SCRIPT = """\
import torch
from lightning.pytorch import LightningModule, Trainer

class Model(LightningModule):
    def training_step(self, batch):
        return self.layer(batch.log()).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

model = Model()
model.layer = torch.nn.Linear(1, 1)
loader = torch.utils.data.DataLoader(torch.tensor([[1.0], [2.0], [-1.0], [3.0]]))
Trainer(max_epochs=1, logger=False, enable_checkpointing=False, accelerator="cpu").fit(model, loader)
"""


def test_the_command_attaches_to_a_library_that_is_imported_later(folder):
    pytest.importorskip("lightning.pytorch")
    (folder / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "whynan", "run", "--watch", "--json", "run.json", "train.py"]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert (ran.returncode, ran.stderr.count("[domain]")) == (3, 1)
    assert "Traceback" not in ran.stderr
    report = json.loads((folder / "run.json").read_text())
    (finding,) = report["findings"]
    assert (finding["origin"]["line"], finding["step"], report["history"]["steps"]) == (6, 2, 2)


@pytest.mark.parametrize(
    ("options", "advice"),
    [(["--on-failure", "skip"], "needs --watch"), (["--watch", "--on-failure", "warn"], "--on-failure skip")],
)
def test_a_policy_that_does_not_apply_is_refused(options, advice, folder, capsys):
    (folder / "train.py").write_text("")
    assert main(["run", *options, "train.py"]) == 2
    assert advice in capsys.readouterr().err
