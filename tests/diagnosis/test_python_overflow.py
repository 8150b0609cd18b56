import math
import types

import pytest
import torch
from torch import nn

import whynan
from whynan.diagnosis.divergence import explain_overflow_error
from whynan.results.history import History


def nothing(loss):
    pass


def train(after=nothing, before=nothing, lr=lambda step: 20, weight=lambda step: 1, steps=30, loop=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 50))
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr(0))
    for step in loop(model, optimizer) if loop else range(steps):
        tokens = torch.randint(50, (65,))
        optimizer.param_groups[0]["lr"] = lr(step)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(tokens[:-1]), tokens[1:]) * weight(step)
        before(loss)
        loss.backward()
        optimizer.step()
        after(loss)


def finding_of(**options):
    with pytest.raises(whynan.NonFiniteError) as caught, whynan.trace():
        train(**options)
    assert isinstance(caught.value.__cause__, OverflowError)
    return caught.value.finding


def exp(loss):
    return math.exp(loss.item())


def under_another_name(loss):
    value = float(loss)
    return 2**value


def on_other_data(loss):
    metrics = {"eval_loss": 1.1 * loss.item()}
    return math.e ** metrics["eval_loss"]


def perplexity(loss):
    meter = types.SimpleNamespace(average=0.9 * loss.item())
    return math.exp(meter.average)


def in_a_message(loss):
    return f"loss {loss.item():.2f} | ppl {math.exp(loss.item()):8.2f} | bits {loss.item() / math.log(2):.2f}"


def in_a_long_string(loss):
    return f"""
        loss: {loss.item():.2f}
        perplexity: {math.exp(loss.item()):8.2f}
    """


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize(
    "log", [exp, under_another_name, on_other_data, perplexity, in_a_message, in_a_long_string]
)
def test_the_power_of_a_diverged_loss_is_a_divergence(log):
    finding = finding_of(after=log)
    assert (finding.cause, finding.divergence.onset, finding.origin.function) == (
        "divergence",
        0,
        log.__name__,
    )
    assert "The loss went from 4.1 at step 0" in finding.explanation
    assert finding.symptom.kind == "exception" and finding.fix.lr_divisor


def test_a_mean_of_recorded_losses_is_recognised_by_its_value():
    seen = []

    def log(loss):
        seen.append(loss.item())
        total = sum(seen)
        return len(seen) == 10 and math.exp(total / len(seen))

    assert finding_of(after=log).cause == "divergence"


def test_a_loss_that_is_not_in_the_history_yet_is_read_from_the_frame():
    finding = finding_of(before=exp)
    assert (finding.cause, finding.step) == ("divergence", 1)
    assert "Here loss is 3,5" in finding.explanation and "update of step 0" in finding.divergence.evidence[0]


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_jump_of_the_rate_is_seen_between_samples_of_the_weights(when):
    finding = finding_of(**{when: exp}, lr=lambda step: 0.001 if step < 20 else 100)
    assert (finding.cause, finding.divergence.onset) == ("divergence", 20)
    assert "from 0.001 to 100" in finding.divergence.evidence[0]


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("first", [0, 20], ids=["a summed loss", "one bad batch"])
def test_a_huge_loss_in_sound_training_is_only_an_overflow(first, when):
    finding = finding_of(
        **{when: exp}, lr=lambda step: 0.001, weight=lambda step: 1000 if step >= first else 1
    )
    assert (finding.cause, finding.divergence, finding.fix.edits) == ("overflow", None, ())
    assert "diverge" not in str(finding)


def of_a_schedule(loss):
    growth = 900.0
    return loss.item() > 1000 and math.exp(growth)


def of_a_scale(loss):
    loss_scale = 2000.0
    return loss.item() > 1000 and 2**loss_scale


def of_an_integer(loss):
    return loss.item() > 1000 and int(loss.item()).to_bytes(1, "big")


def by_hand(loss):
    if loss.item() > 1000:
        raise OverflowError("the loss is too high")


@pytest.mark.parametrize("log", [of_a_schedule, of_a_scale, of_an_integer, by_hand])
def test_another_overflow_in_a_diverged_run_gets_no_finding(log):
    with pytest.raises(OverflowError), whynan.trace() as session:
        train(after=log)
    assert session.findings == []


def test_an_ordinary_loss_is_not_blamed_for_a_large_factor():
    with pytest.raises(OverflowError), whynan.trace() as session:
        train(after=lambda loss: math.exp(1000 * loss.item()), lr=lambda step: 0.001)
    assert session.findings == []


def test_it_needs_no_tracer():
    watched = []

    def loop(model, optimizer):
        watched.append(whynan.watch(range(30), model, optimizer))
        return watched[0]

    with pytest.raises((OverflowError, whynan.NonFiniteError)) as caught:
        train(after=exp, loop=loop)
    error = caught.value.__cause__ or caught.value
    assert explain_overflow_error(error, watched[0].history).cause == "divergence"
    assert explain_overflow_error(OverflowError("never raised"), History()) is None
