"""A program that runs several jobs, and catches what they raise."""

import pytest

SWEEP = """
    import logging, sys, traceback
    import torch

    def job(bad):
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for x in torch.utils.data.DataLoader(torch.arange(40.0).sub(bad).abs()[:, None]):
            optimizer.zero_grad()
            model(x.log()).square().sum().backward()
            optimizer.step()

    job(-1)
    try:
        job(8)
    except Exception as error:
        HANDLER
"""
MODES = pytest.mark.parametrize("mode", [[], ["--watch"]], ids=["traced", "watched"])


@MODES
def test_each_job_counts_its_own_steps(mode, write, run):
    write(SWEEP.replace("HANDLER", "raise"))
    result = run(*mode, "train.py")
    assert [(each["step"], each["earlier_steps"]) for each in result.findings] == [(8, 40)]
    assert "Step 8," in result.stderr
