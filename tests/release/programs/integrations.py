"""A user's program, written against whynan 0.1.0: python integrations.py PART, in an empty folder.

It uses both callbacks and the cell magic, with every option.
"""

import sys
from pathlib import Path

import scoring
import torch

from whynan import NonFiniteError


def callback_options(callback_class, fit):
    """`fit(callback, values)` trains on one value a step, and returns the tags that the framework logged."""
    written = []
    callback = callback_class(
        on_failure="skip",
        max_skips=1,
        writer=lambda scalars, step: written.extend(scalars),
        capsule="capsules",
        capsule_weights=True,
        user_code=["scoring"],
        evidence_budget=1 << 20,
    )
    assert {"whynan/loss", "whynan/skipped"} <= fit(callback, [0.5, 0.0, 0.25])
    (finding,) = callback.findings
    assert (callback.skipped, finding.step, finding.cause) == (1, 1, "divide-by-zero")
    assert Path(finding.origin.file).name == "scoring.py"
    assert Path(finding.capsule, "weights.safetensors").is_file()
    assert callback.history.whole("loss").steps[0] == 0 and "whynan/loss" in written

    logged = fit(callback_class(log=False), [0.5, 0.25])
    assert not any(tag.startswith("whynan/") for tag in logged)

    for options in (
        {},
        {"on_failure": "raise"},
        {"on_failure": "skip", "max_skips": 1},
        {"on_failure": "pdb"},
    ):
        try:
            fit(callback_class(**options), [0.5, 0.0, 0.0])
        except NonFiniteError as error:
            assert error.finding.origin.op == "log"
        else:
            raise AssertionError(f"{options} did not stop the training")


def use_transformers():
    import transformers
    from transformers.integrations import TensorBoardCallback

    from whynan.integrations.transformers import WatchCallback

    class Model(torch.nn.Linear):
        def forward(self, chance):
            return {"loss": super().forward(scoring.surprise(chance)).square().mean()}

    class Board(set):
        def add_scalar(self, tag, value, step):
            self.add(tag.removeprefix("train/"))  # the prefix is the Trainer's

        def __getattr__(self, name):
            return lambda *arguments: None

    def fit(callback, values):
        board = Board()
        arguments = transformers.TrainingArguments(
            "out",
            per_device_train_batch_size=1,
            num_train_epochs=1,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            use_cpu=True,
        )

        class InOrder(torch.utils.data.IterableDataset):
            def __len__(self):
                return len(values)

            def __iter__(self):
                return ({"chance": torch.tensor([value])} for value in values)

        callbacks = [TensorBoardCallback(board), callback]
        transformers.Trainer(Model(1, 1), arguments, train_dataset=InOrder(), callbacks=callbacks).train()
        return board

    assert issubclass(WatchCallback, transformers.TrainerCallback)
    callback_options(WatchCallback, fit)


def use_lightning():
    import lightning

    from whynan.integrations.lightning import WatchCallback

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, chance):
            return self.layer(scoring.surprise(chance)).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    def fit(callback, values):
        tags = set()

        class Logger(lightning.pytorch.loggers.logger.DummyLogger):
            def log_metrics(self, metrics, step=None):
                tags.update(metrics)

        trainer = lightning.Trainer(
            max_epochs=1,
            accelerator="cpu",
            callbacks=[callback],
            logger=Logger(),
            log_every_n_steps=1,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.tensor(values).unsqueeze(1)))
        return tags

    assert issubclass(WatchCallback, lightning.Callback)
    callback_options(WatchCallback, fit)


def use_notebook():
    from IPython.core.formatters import DisplayFormatter
    from IPython.core.interactiveshell import InteractiveShell

    Path("ipython").mkdir()
    shell = InteractiveShell.instance(ipython_dir="ipython")
    assert shell.run_cell("%load_ext whynan").success
    assert shell.run_cell("import scoring, torch, whynan").success

    def run(flags):
        body = "went_on = False\nwhynan.check(scoring.surprise(torch.zeros(1)))\nwent_on = True"
        return shell.run_cell(f"%%whynan {flags}\n{body}").error_in_exec

    assert run("").finding.origin.library.function == "surprise" and not shell.user_ns["went_on"]
    finding = run("--on-failure raise --user-code scoring --user-code other --capsule capsules").finding
    assert Path(finding.origin.file).name == "scoring.py" and Path(finding.capsule, "capsule.json").is_file()
    assert "text/html" in DisplayFormatter().format(finding)[0]
    assert run("--on-failure warn") is None and shell.user_ns["went_on"]
    assert run("--on-failure pdb") is None


if __name__ == "__main__":
    globals()[sys.argv[1]]()
