"""`watch` and `guard` around the objects that Accelerate has prepared."""

import pytest
import torch
from framework_runs import ORIGIN, rows
from torch.utils.data import DataLoader
from watched_runs import assert_identical, line_of, make, state_of, under_guard, under_watch

import whynan

accelerate = pytest.importorskip("accelerate")

pytestmark = pytest.mark.usefixtures("left_as_it_was")
either = pytest.mark.parametrize("run", [under_guard, under_watch])


class Training:
    def __init__(self, data, accumulate=3, precision="no"):
        self.accelerator = accelerator = accelerate.Accelerator(
            cpu=True, gradient_accumulation_steps=accumulate, mixed_precision=precision
        )
        if precision == "fp16":  # Accelerate makes a scaler only for an accelerator
            accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu", init_scale=64.0)
        model, optimizer = make()
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        prepared = accelerator.prepare(model, optimizer, DataLoader(data, 4), schedule)
        self.model, self.optimizer, self.loader, self.schedule = prepared

    def step(self, batch):
        with self.accelerator.accumulate(self.model):
            self.accelerator.backward(self.model(**batch).square().mean())
            if self.accelerator.sync_gradients:
                self.accelerator.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.schedule.step()
            self.optimizer.zero_grad()

    def under(self, run, **options):
        return run(self.step, self.loader, self.model, self.optimizer, **options)


@either
@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
def test_a_healthy_training_is_bit_identical(run, precision):
    plain = Training(rows(28), precision=precision)
    for batch in plain.loader:
        plain.step(batch)
    watched = Training(rows(28), precision=precision)
    assert watched.under(run).history.steps == 3
    assert_identical(state_of(watched.model, watched.optimizer), state_of(plain.model, plain.optimizer))


@either
@pytest.mark.parametrize(("bad", "precision"), [(5, "no"), (13, "bf16"), (21, "fp16"), (29, "no")])
def test_a_bad_batch_anywhere_in_a_step_is_explained(run, bad, precision):
    training = Training(rows(32, bad=[bad]), precision=precision)
    with pytest.raises(whynan.NonFiniteError) as raised:
        training.under(run)
    finding = raised.value.finding
    assert (line_of(finding.origin), finding.step) == (ORIGIN, bad // 12)
    assert all(value.isfinite().all() for value in training.model.state_dict().values())
    if run is under_watch:
        assert finding.samples.indices == (str(bad),)


@pytest.mark.parametrize("bad", [13, 17, 41])
def test_a_replay_shifts_neither_the_accumulation_nor_the_schedule(bad):
    ends = []
    for run in (under_guard, under_watch):  # watch skips with no replay
        training = Training(rows(44, bad=[bad]))
        assert training.under(run, on_failure="skip").skipped == 1
        ends.append((state_of(training.model, training.optimizer), training.schedule.get_last_lr()))
    assert_identical(*ends)
