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


def test_it_names_the_samples_of_a_bad_batch():
    batches = "torch.utils.data.DataLoader(torch.tensor([1.0, 1.0, 1.0, torch.nan]), 2)"
    script = SCRIPT.replace("[1.0, 1.0, -1.0]", batches).replace("x < 0", "step")
    script = script.format(ending="torch.distributions.Normal(x * weight, 1)")
    told = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "step 1 followed a bad batch: batch already held NaN, in row 1" in told and "index 3" in told
