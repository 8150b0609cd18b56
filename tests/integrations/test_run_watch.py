"""`whynan run --watch`, on programs that have a DataLoader and never mention whynan."""

import itertools
import json
import subprocess
import sys

import pytest
import torch
from attached_runs import attached
from framework_runs import ORIGIN, rows
from torch import nn
from torch.utils.data import DataLoader
from watched_runs import assert_identical, line_of, make, state_of

import whynan
from whynan.cli import main

pytestmark = [pytest.mark.usefixtures("left_as_it_was"), pytest.mark.filterwarnings("ignore")]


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


def one_ahead(loader, model, optimizer):
    def prefetch(batches):
        held = next(batches)
        for batch in batches:
            yield held
            held = batch
        yield held

    for batch in prefetch(iter(loader)):
        update(model, optimizer, batch)


def zipped(loader, model, optimizer):
    for pair in zip(DataLoader(rows(40), 4), loader, strict=True):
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
        one_ahead,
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
    loop(DataLoader(rows(40, **faults), 4), model, optimizer)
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
        train(loop, bad=[33])
    finding = raised.value.finding
    assert (line_of(finding.origin), finding.cause) == (ORIGIN, "domain")
    assert finding.step == (4 if loop is accumulating else 8)
    if loop is not zipped:
        assert finding.samples.indices == ("33",)


@every_loop
def test_a_bad_step_can_be_skipped(loop):
    with attached("skip") as attachment:
        weights, _ = train(loop, bad=[33])
    assert all(value.isfinite().all() for value in weights.values())
    assert attachment.notes == [f"skipped {'2 steps' if loop in (epochs, accelerated) else '1 step'} in all."]


def test_advice_is_spelled_as_a_flag(capsys):
    with pytest.raises(whynan.NonFiniteError) as raised, attached("skip"):
        train(epochs, bad=range(40))
    assert "With --on-failure raise it is explained" in capsys.readouterr().err
    assert any("the limit of --on-failure skip" in note for note in raised.value.finding.notes)


def test_the_last_batch_of_the_last_epoch_is_replayed():
    with pytest.raises(whynan.NonFiniteError) as raised, attached():
        train(evaluating_midway, bad=[39])
    assert (line_of(raised.value.finding.origin), raised.value.finding.step) == (ORIGIN, 9)


def test_a_second_model_is_watched_in_its_turn():
    with pytest.raises(whynan.NonFiniteError) as raised, attached():
        train(epochs)
        train(epochs, bad=[33])
    assert line_of(raised.value.finding.origin) == ORIGIN


def test_a_program_that_watches_itself_is_left_to_it():
    def watching(loader, model, optimizer):
        for batch in whynan.watch(loader, model, optimizer, on_failure="skip"):
            update(model, optimizer, batch)

    with attached() as attachment:
        train(watching, bad=[33])
    assert attachment.notes == ["skipped 1 step in all."]


class Crops(torch.utils.data.Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        crop = torch.randint(100, (4,)).float()
        return {"x": 1 / crop if index > 20 else crop, "shift": torch.tensor(1.0)}


def test_a_sample_that_is_bad_by_chance_is_loaded_again_as_it_was():
    with pytest.raises(whynan.NonFiniteError) as raised, attached():
        epochs(DataLoader(Crops(), 4), *make())
    assert "1 / crop" in line_of(raised.value.finding.origin)


def classify(batches):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    for x in batches:
        nn.functional.binary_cross_entropy(model(x).sigmoid(), torch.ones_like(x)).backward()
        optimizer.step()


def test_an_exception_after_a_bad_batch_names_its_samples():
    data = torch.ones(20, 1).index_fill(0, torch.tensor(13), torch.nan)
    with pytest.raises(whynan.NonFiniteError) as raised, attached():
        classify(DataLoader(data, 2))
    assert raised.value.finding.samples.indices == ("13",)
    assert "between 0 and 1" in str(raised.value.__cause__)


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
    [
        (["--on-failure", "skip"], "needs --watch"),
        (["--trace-from", "3"], "needs --watch"),
        (["--watch", "--on-failure", "warn"], "--on-failure skip"),
    ],
)
def test_a_policy_that_does_not_apply_is_refused(options, advice, folder, capsys):
    (folder / "train.py").write_text("")
    assert main(["run", *options, "train.py"]) == 2
    assert advice in capsys.readouterr().err
