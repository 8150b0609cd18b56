"""What a DataLoader's dataset adds to a finding."""

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Subset
from watched_runs import line_of, make, step_of

import whynan


class Standardised(Dataset):
    """Sample 13 is constant, so its deviation is 0."""

    def __init__(self):
        self.raw = torch.arange(96.0).reshape(24, 4)
        self.raw[13] = 1.0
        self.loads = 0

    def __len__(self):
        return len(self.raw)

    def __getitem__(self, index):
        self.loads += 1
        raw = self.raw[index] * torch.rand(())
        x = (raw - raw[0]) / raw.std()
        return x, torch.tensor(1.0)


def train(loader, **options):
    model, optimizer = make()
    for batch in (watched := whynan.watch(loader, model, optimizer, **options)):
        step_of(model, optimizer)(batch)
    return watched


def failure_of(loader):
    with pytest.raises(whynan.NonFiniteError) as raised:
        train(loader)
    return raised.value.finding


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_that_arrived_bad_is_traced_into_the_data_set(workers):
    finding = failure_of(DataLoader(Standardised(), 6, num_workers=workers))
    assert line_of(finding.origin) == "x = (raw - raw[0]) / raw.std()"
    assert (finding.cause, finding.phase, finding.step) == ("divide-by-zero", "data", 2)
    assert (finding.samples.indices, finding.symptom.kind) == (("13",), "buffer")


def test_a_run_that_goes_on_loads_nothing_twice():
    data = Standardised()
    assert train(DataLoader(data, 6), on_failure="skip").skipped == 1
    assert data.loads == len(data)


@pytest.mark.parametrize("second_time", ["finite", "raises", "another row"])
def test_samples_that_load_differently_the_second_time_blame_no_line(second_time):
    class Changing(Standardised):
        def __getitem__(self, index):
            if self.loads == 18:
                self.raw[13] = torch.arange(4.0)
                self.raw[12] = 1.0 if second_time == "another row" else torch.arange(4.0)
                assert second_time != "raises"
            return super().__getitem__(index)

    finding = failure_of(DataLoader(Changing(), 6))
    assert (finding.origin, finding.cause, finding.samples.indices) == (None, "bad-input", ("13",))


def test_the_whole_batch_is_named_where_no_row_stands_out():
    shift = torch.ones(12)
    shift[6:] = -1
    finding = failure_of(DataLoader(list(zip(torch.randn(12, 4), shift, strict=True)), 6))
    assert "The batch was made of dataset indices 6, 7, 8, 9, 10, 11." in finding.notes


def test_a_batch_sampler_that_yields_iterators_is_not_used_up():
    data = [(torch.randn(4), torch.tensor(1.0)) for _ in range(8)]
    loader = DataLoader(data, batch_sampler=[iter(range(4)), iter(range(4, 8))])
    assert train(loader).history.steps == 2


def negative_at(index):
    shift = torch.ones(40)
    shift[index] = -1
    return list(zip(torch.randn(40, 4), shift, strict=True))


@pytest.mark.parametrize(("bad", "named"), [(5, None), (21, ((1,), ("21",)))])
def test_an_iterator_whose_workers_have_started_names_the_right_sample_or_none(bad, named):
    finding = failure_of(iter(DataLoader(negative_at(bad), 4, num_workers=1)))
    assert (finding.samples and (finding.samples.rows, finding.samples.indices)) == named


def test_a_body_that_takes_batches_itself_does_not_shift_the_indices():
    model, optimizer = make()
    iterator = iter(DataLoader(negative_at(17), 4))
    with pytest.raises(whynan.NonFiniteError) as raised:
        for batch in whynan.watch(iterator, model, optimizer):
            step_of(model, optimizer)(batch)
            next(iterator)
    assert raised.value.finding.samples.indices == ("17",)


def test_persistent_workers_name_the_right_sample_after_an_epoch_that_was_cut_short():
    model, optimizer = make()
    loader = DataLoader(negative_at(21), 4, num_workers=1, persistent_workers=True)
    for batch in whynan.watch(loader, model, optimizer):
        step_of(model, optimizer)(batch)
        break
    assert failure_of(loader).samples.indices == ("21",)


def test_the_samplers_iterator_stays_where_a_resumable_loader_saves_its_state_from():
    iterator = iter(DataLoader(negative_at(39)[:8], 4))
    sampler = iterator._sampler_iter
    assert train(iterator).history.steps == 2
    assert iterator._sampler_iter is sampler


def test_a_subset_that_repeats_itself_can_be_watched():
    class Twice(Subset):
        def __len__(self):
            return 2 * len(self.indices)

        def __getitems__(self, indices):
            return super().__getitems__([index % len(self.indices) for index in indices])

    assert train(DataLoader(Twice(negative_at(39), range(8)), 4)).history.steps == 4
