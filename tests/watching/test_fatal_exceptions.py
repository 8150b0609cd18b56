"""A bare `watch` is not told of an exception in its loop's body."""

import subprocess
import sys

import pytest

SCRIPT = """
import torch, whynan

def wrapped(batches):
    for batch in batches:
        yield batch

def train():
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight])
    for step, x in enumerate(wrapped(whynan.watch([1.0, 1.0, -1.0], None, optimizer))):
        if x < 0:
            {ending}
        weight.sum().backward()
        optimizer.step()
    torch.distributions.Normal(weight * torch.nan, 1)

train()
"""


@pytest.mark.parametrize(
    ("ending", "speaks"), [("torch.distributions.Normal((x * weight).log(), 1)", True), ("break", False)]
)
def test_it_owns_up_to_an_exception_in_the_body_and_to_no_later_one(ending, speaks):
    run = subprocess.run([sys.executable, "-c", SCRIPT.format(ending=ending)], capture_output=True, text=True)
    assert run.returncode == 1 and "ValueError: Expected parameter loc" in run.stderr
    assert ("watch cannot explain this ValueError in step 2" in run.stderr) == speaks
