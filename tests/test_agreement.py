"""Every entry point has the same idea of a symptom, and gives the same finding for it."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from watched_runs import assert_identical, line_of, state_of

import whynan
from whynan.integrations.attaching import Attachment
from whynan.session.options import Options
from whynan.session.session import Session


class Net(nn.Module):
    """A sample of 0 makes `fault` strike. The other samples are 1."""

    def __init__(self, fault):
        super().__init__()
        self.fault, self.linear = fault, nn.Linear(2, 1)
        self.register_buffer("average", torch.zeros(()))
        self.register_buffer("mask", torch.tensor([0.0, -torch.inf]))

    def forward(self, x):
        out = self.linear(x.to(self.linear.weight.dtype))
        return self.fault(self, x, out).square().mean()


def bad_loss(net, x, out):
    return out + x[:, :1].log()  # origin


def bad_gradient(net, x, out):
    return (out * x[:, :1]).square().sqrt()  # origin


def nan_in_an_average(net, x, out):
    ratio = x.sum() / x.sum()  # origin
    net.average.lerp_(ratio, 0.1)
    return out


def inf_in_a_rebound_average(net, x, out):
    net.average = 0.9 * net.average + x.sum().reciprocal()  # origin
    return out


def nan_in_a_mask(net, x, out):
    net.mask[0] += (x.sum() - 1).sqrt()  # origin
    return out


def healthy(net, x, out):
    return out


def set_up(fault, dtype=torch.float32, optimizer=torch.optim.Adam):
    torch.manual_seed(0)
    net = Net(fault).to(dtype)
    return net, optimizer(net.parameters(), lr=0.01)


def samples(bad=3):
    return DataLoader(torch.tensor([[float(step != bad)] * 2 for step in range(6)]))


def train(net, optimizer, x):
    optimizer.zero_grad()
    net(x).backward()
    optimizer.step()  # update


def plain(net, optimizer, loader):
    for x in loader:
        train(net, optimizer, x)


def trace(net, optimizer, loader):
    with whynan.trace():
        plain(net, optimizer, loader)


def watch(net, optimizer, loader, **options):
    plain(net, optimizer, whynan.watch(loader, net, optimizer, **options))


def guard(net, optimizer, loader, **options):
    guarded = whynan.guard(net, optimizer, **options)(lambda x: train(net, optimizer, x))
    for x in loader:
        guarded(x)


def run_watch(net, optimizer, loader):
    with Attachment(Session(Options()), others_train=lambda: False):
        plain(net, type(optimizer)(net.parameters(), lr=0.01), loader)


def lightning(net, optimizer, loader):
    pl = pytest.importorskip("lightning.pytorch")
    from whynan.integrations.lightning import WatchCallback

    class Module(pl.LightningModule):
        def training_step(self, x):
            return self.net(x)

        def configure_optimizers(self):
            return optimizer

    module = Module()
    module.net = net
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    trainer = pl.Trainer(max_epochs=1, accelerator="cpu", logger=False, callbacks=[WatchCallback()], **quiet)
    trainer.fit(module, loader)


def finding_of(entry, *arguments):
    with pytest.raises(whynan.NonFiniteError) as caught:
        entry(*arguments)
    return caught.value.finding


def essence(finding):
    """All that does not depend on whether the loop or the model is the user's or a framework's."""
    origin = dataclasses.replace(finding.origin, module=None)
    what = finding.headline, finding.cause, finding.explanation, finding.fix and finding.fix.edits
    return origin, what, finding.phase, finding.step, finding.elements, finding.symptom.kind


FAULTS = [bad_loss, bad_gradient, nan_in_an_average, inf_in_a_rebound_average, nan_in_a_mask]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("entry", [watch, guard, run_watch, lightning])
@pytest.mark.parametrize("fault", FAULTS)
def test_each_entry_point_gives_the_finding_of_trace(fault, entry):
    expected = finding_of(trace, *set_up(fault), samples())
    assert line_of(expected.origin).endswith("# origin") and expected.step == 3
    net, optimizer = set_up(fault)
    assert essence(finding_of(entry, net, optimizer, samples())) == essence(expected)

    before = set_up(fault)
    plain(*before, list(samples())[:3])
    assert_identical(net.state_dict(), before[0].state_dict())


@pytest.mark.parametrize("entry", [watch, guard])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_skipped_step_is_as_if_its_batch_had_been_left_out(fault, entry):
    expected = set_up(fault)
    plain(*expected, [x for x in samples() if x.any()])
    net, optimizer = set_up(fault)
    entry(net, optimizer, samples(), on_failure="skip")
    assert_identical(state_of(net, optimizer), state_of(*expected))
    assert whynan.guard(net, optimizer).history.steps == 5


@pytest.mark.parametrize("entry", [watch, guard])
def test_adam_in_float16_is_explained_alike_and_gets_the_same_edit(entry):
    def finding(entry):
        torch.manual_seed(0)
        net = Net(healthy).half()
        optimizer = torch.optim.Adam(net.parameters())
        return finding_of(entry, net, optimizer, [torch.tensor([[1.0, 0.0]])] * 3)

    traced, watched = finding(trace), finding(entry)
    assert "eps=1e-4" in traced.fix.edits[0].text and watched.fix.edits == traced.fix.edits
    assert "eps = 1e-08 rounds to 0 in float16" in traced.explanation
    for field in ("headline", "cause", "phase", "step", "explanation"):
        assert getattr(watched, field) == getattr(traced, field)
    assert line_of(watched.origin) == line_of(traced.origin) == "optimizer.step()  # update"


@pytest.mark.parametrize("entry", [watch, guard])
def test_an_overflow_in_the_optimizers_state_is_found_though_the_weights_stay_finite(entry):
    def huge(net, x, out):
        return out * torch.where(x.any(), 1, 1e11)

    traced = finding_of(trace, *set_up(huge), samples())
    if entry is guard:  # It has no end of the loop at which to look, so it looks once in 100 steps.
        watched = finding_of(entry, *set_up(huge), [*samples(), *[torch.ones(1, 2)] * 100])
    else:
        watched = finding_of(entry, *set_up(huge), samples())
    assert (watched.headline, watched.cause) == (traced.headline, "overflow")
    assert watched.symptom.kind == traced.symptom.kind == "parameter"


def caches_a_mask(net, x, out):
    net.average.fill_(0 if x.any() else -torch.inf)
    return out


def writes_a_marker(net, x, out):
    net.average.fill_(0 if x.any() else torch.inf)
    return out


def stores_missing_data(net, x, out):
    net.average.copy_(torch.where(x.any(), 0, torch.nan))
    return out


@pytest.mark.parametrize("entry", [trace, watch, guard])
@pytest.mark.parametrize("habit", [caches_a_mask, writes_a_marker, stores_missing_data])
def test_a_buffer_that_is_filled_on_purpose_changes_nothing(habit, entry):
    expected = set_up(habit)
    plain(*expected, samples())
    random = torch.get_rng_state()
    net, optimizer = set_up(habit)
    entry(net, optimizer, samples())
    assert_identical(state_of(net, optimizer), state_of(*expected))
    assert torch.equal(torch.get_rng_state(), random)


def test_a_buffer_that_starts_as_a_marker_costs_no_replay(capfd):
    net, optimizer = set_up(writes_a_marker)
    net.average.fill_(torch.inf)
    turns = [train(net, optimizer, x) for x in whynan.watch(samples(), net, optimizer)]
    assert (len(turns), capfd.readouterr().err) == (6, "")
