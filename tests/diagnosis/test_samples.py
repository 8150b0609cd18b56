"""A sample is named only where the batch dimension can be followed to the failing op."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from traced_runs import failure

import whynan


def samples_of(change, collate=None):
    """The finding's samples, where element [2, 1] of sample 5 is negative and every dimension is 4."""

    def program():
        data = torch.ones(8, 4, 4)
        data[5, 2, 1] = -1
        for (batch,) in DataLoader(TensorDataset(data), batch_size=4, collate_fn=collate):
            whynan.check(change(batch).log())

    return failure(program).finding.samples


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x * 2,
        lambda x: x.transpose(0, 1),
        lambda x: x.permute(2, 1, 0).contiguous() * 2,
        lambda x: x.flatten(0, 1) @ torch.eye(4),
        lambda x: x.transpose(0, 1).reshape(16, 4),
        lambda x: (x.transpose(0, 1) * 2).amin(0),
        lambda x: torch.stack([x, x])[1],
        lambda x: torch.cat([x[2:], x[:2]]),
        lambda x: x[torch.tensor([3, 2, 0, 1])],
        lambda x: x[1] * 2,
        lambda x: nn.functional.avg_pool1d(x, 1),
    ],
)
def test_the_sample_is_followed(change):
    samples = samples_of(change)
    assert (samples.rows, samples.indices) == ((1,), ("5",))


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.flip(0),
        lambda x: x.roll(1, 0),
        lambda x: x.amin(0),
        lambda x: x.sort(0).values,
        lambda x: torch.eye(4).flip(0) @ x.flatten(1),
        lambda x: x.index_select(0, torch.tensor([3, 2, 0, 1])),
        lambda x: torch.from_numpy(x.numpy().transpose(1, 0, 2).copy()),
    ],
)
def test_no_sample_is_named_once_the_rows_may_have_moved(change):
    assert samples_of(change) is None


def test_a_time_major_batch_is_not_taken_for_batch_major():
    assert samples_of(lambda x: x, lambda items: [torch.stack([each for (each,) in items], dim=1)]) is None


def test_without_a_loader_the_rows_are_those_of_the_models_input():
    def program():
        whynan.check(nn.Identity()(torch.tensor([[1.0], [-1.0]])).log())

    assert "in row 1 of the model's input" in str(failure(program).finding)


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_row_of_the_input_is_named_unless_it_may_be_a_time_step(batch_first):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.GRU(1, 2, batch_first=batch_first)

        def forward(self, x):
            return self.layer(x.log())[0]

    x = torch.ones(4, 3, 1)
    x[2, 1] = -1
    samples = failure(lambda: Model()(x).sum().backward()).finding.samples
    assert (samples and samples.rows) == ((2,) if batch_first else None)
