"""`whynan run --watch` in this process, and a small training that fails well after its traced start."""

import contextlib
import linecache

import pytest
import torch
from torch import nn

import whynan
from whynan.integrations.attaching import Attachment
from whynan.session.options import Options
from whynan.session.session import Session

STEPS, BAD = 20, 12


@contextlib.contextmanager
def attached(on_failure="raise", **options):
    session = Session(Options(on_failure=on_failure, from_command_line=True, program="train.py", **options))
    with Attachment(session, others_train=lambda: False):
        yield session


def failure_of(program, *args, **options):
    with pytest.raises(whynan.NonFiniteError) as raised, attached(**options):
        program(*args)
    return raised.value.finding


def is_marked(finding):
    """Whether a finding blames a line that ends in `# origin`."""
    place = finding.origin
    return place is not None and linecache.getline(place.file, place.line).rstrip().endswith("# origin")


def is_traced():
    return bool(torch.utils._python_dispatch._get_current_dispatch_mode_stack())


def inputs(bad=None, count=STEPS):
    """Batches whose logarithm is finite, but for one element of the batch `bad`."""
    data = torch.rand(count, 6, 4, generator=torch.Generator().manual_seed(1)) + 1
    if bad is not None:
        data[bad, 2, 1] = -1
    return data


def learner(optimizer=torch.optim.Adam):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))
    return model, optimizer(model.parameters(), lr=0.01)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
