"""`whynan.ignore`: code that diverges on purpose."""

import copy

import pytest
import torch
from attached_runs import attached, inputs, learner, update

import whynan


@whynan.ignore()
def find_rate(model):
    """Return the losses of a copy of the model, at rates that end in NaN."""
    trial = copy.deepcopy(model)
    optimizer, losses = torch.optim.SGD(trial.parameters(), lr=1.0), []
    for power, batch in enumerate(inputs()):
        optimizer.param_groups[0]["lr"] = 100.0**power / 1e3 if power < 18 else 1.0
        update(optimizer, loss := trial(batch).square().mean())
        losses.append(loss.detach())
        whynan.check(loss)
    return torch.stack(losses)


def train(bad=None):
    model, optimizer = learner()
    for step, batch in enumerate(inputs(bad)):
        if step == 0:
            assert find_rate(model)[-1].isnan()
        elif step == 7:
            find_rate(model)
        update(optimizer, model(batch.log()).square().mean())
    return model.state_dict()


@pytest.mark.parametrize("observer", [whynan.trace, attached])
def test_nothing_in_it_is_a_symptom_or_a_step(observer, capsys):
    plain = train()
    with observer() as session:
        observed = train()
    torch.testing.assert_close(observed, plain, rtol=0, atol=0)
    assert (session.findings, session.history.steps, capsys.readouterr().err) == ([], 20, "")


@pytest.mark.parametrize("observer", [whynan.trace, attached])
def test_a_fault_after_it_is_still_found(observer):
    with pytest.raises(whynan.NonFiniteError) as raised, observer():
        train(bad=12)
    assert (raised.value.finding.cause, raised.value.finding.step) == ("domain", 12)


def test_a_watched_loop_inside_it_vetoes_nothing():
    model, optimizer = learner()
    with whynan.ignore():
        for batch in whynan.watch(inputs(bad=3), model, optimizer):
            update(optimizer, model(batch.log()).square().mean())
    assert model[0].weight.isnan().all()


def test_bad_weights_that_it_leaves_behind_are_traced_back_into_it():
    model, optimizer = learner()
    with pytest.raises(whynan.NonFiniteError) as raised, whynan.trace():
        with whynan.ignore():
            update(optimizer, model(inputs(bad=0)[0].log()).square().mean())
        update(optimizer, model(inputs()[0]).square().mean())
    assert raised.value.finding.origin.op == "log"


def test_its_exception_stays_as_it_is():
    with pytest.raises(RuntimeError) as raised, whynan.trace(), whynan.ignore():
        torch.multinomial(torch.tensor([-1.0, 1.0]).sqrt(), 1)
    assert not isinstance(raised.value, whynan.NonFiniteError)
