"""A large batch on the host is copied only for a loop that writes to it."""

import pytest
import torch
from torch import nn

import whynan

ROWS = 1 << 19


def batches(bad_step):
    for step in range(8):
        yield torch.full((ROWS, 2), -1.0 if step == bad_step else 4.0)


def watched(step, data):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for number, x in enumerate(whynan.watch(data, model, optimizer)):
        optimizer.zero_grad()
        model(step(x, number)[:4]).sum().backward()
        optimizer.step()


def finding_of(step):
    with pytest.raises(whynan.NonFiniteError) as caught:
        watched(step, batches(bad_step=5))
    return caught.value.finding


def test_a_batch_that_is_only_read_is_not_copied():
    with torch.profiler.profile(record_shapes=True) as profile:
        watched(lambda x, number: x, batches(bad_step=None))
    clones = [event for event in profile.events() if event.name == "aten::clone"]
    assert [event.input_shapes[0] for event in clones].count([ROWS, 2]) == 2


def test_such_a_batch_is_replayed():
    assert finding_of(lambda x, number: x.log()).origin.op == "log"


def through_numpy(x):
    x.numpy()[:] += 0.5
    return x


@pytest.mark.parametrize(
    "write", [lambda x: x.add_(0.5), lambda x: x.data.add_(0.5), through_numpy], ids=["op", "data", "numpy"]
)
@pytest.mark.parametrize("first_write", [0, 3])
def test_a_batch_that_the_loop_writes_to_is_replayed_as_it_was_fetched(write, first_write):
    finding = finding_of(lambda x, number: (write(x) if number >= first_write else x).log())
    assert finding.elements.operands[0].value == "-0.5"


def test_a_first_write_in_the_failing_step_is_owned_up_to():
    finding = finding_of(lambda x, number: (x.add_(0.5) if number >= 5 else x).log())
    assert (finding.origin, finding.unexplained) == (None, "not-replayed")
    assert "kept no copy" in finding.explanation


def test_a_write_to_one_element_is_noticed_in_the_first_steps():
    def step(x, number):
        x.data[1, 1].log_()
        return x

    assert finding_of(step).origin.op == "log"


def test_a_bad_value_in_a_batch_that_was_not_copied_is_hedged():
    with pytest.raises(whynan.NonFiniteError) as caught:
        watched(lambda x, number: x, (x.sqrt() for x in batches(bad_step=5)))
    assert caught.value.finding.cause == "bad-input" and "kept no copy" in caught.value.finding.explanation
