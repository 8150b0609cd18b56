"""Forward passes in threads, and datasets in worker processes."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from traced_runs import assert_unchanged, diagnose, leaf, remarks
from worker_data import Clips

import whynan


def root(x):
    return x.sqrt()  # origin


def in_threads(function, inputs):
    results = {}
    threads = [threading.Thread(target=lambda x=x: results.update({id(x): function(x)})) for x in inputs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [results[id(x)] for x in inputs]


@pytest.mark.parametrize(("value", "cause"), [(-1.0, "domain"), (0.0, "singular-gradient")])
def test_a_forward_pass_in_a_thread_is_traced(value, cause):
    def program():
        sum(in_threads(lambda x: root(x * 2).sin(), [leaf(1.0), leaf(value)])).backward()

    assert diagnose(program).cause == cause


def test_a_pool_older_than_the_trace_is_traced_only_meanwhile():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        diagnose(lambda: pool.submit(root, leaf(0.0)).result().sum().backward())
        assert pool.submit(lambda: root(leaf(0.0)).sum().backward()).result() is None


def test_threads_that_share_a_model_get_the_same_results():
    def program():
        return in_threads(nn.Sequential(nn.Linear(4, 4), nn.Softmax(-1)), list(torch.randn(4, 8, 4)))

    assert_unchanged(program)


def collate_badly(clips):
    return (torch.stack(clips) - 2).log()  # origin


def train_on(loader):
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters())
    for batch in loader:
        model(batch).sum().backward()
        optimizer.step()
    return model.weight


WORKERS = [{}, *({"num_workers": 1, "multiprocessing_context": way} for way in ("fork", "spawn"))]


@pytest.mark.parametrize("workers", WORKERS, ids=["no workers", "fork", "spawn"])
def test_a_fault_in_a_data_set_names_its_line_and_its_sample(workers):
    finding = diagnose(lambda: train_on(DataLoader(Clips(silent=9), 4, **workers)))
    assert (finding.phase, finding.step) == ("data", 2)
    assert (finding.samples.rows, finding.samples.indices) == ((1,), ("9",))


@pytest.mark.parametrize("workers", WORKERS[:2], ids=["no workers", "fork"])
def test_a_fault_in_a_collate_function(workers):
    assert (
        diagnose(lambda: train_on(DataLoader(Clips(), 4, collate_fn=collate_badly, **workers))).phase
        == "data"
    )


def test_a_fault_in_the_model_names_the_samples_of_a_shuffled_loader():
    class Model(nn.Module):
        def forward(self, x):
            return root(x)

    def program():
        data = torch.ones(20, 3)
        data[13, 2] = -1
        for (batch,) in DataLoader(TensorDataset(data), 5, shuffle=True):
            whynan.check(Model()(batch))

    assert diagnose(program).samples.indices == ("13",)


def test_shuffling_in_workers_is_unchanged():
    assert_unchanged(lambda: train_on(DataLoader(torch.randn(12, 3), 4, shuffle=True, num_workers=2)))


def test_persistent_workers_outlive_the_trace():
    loader = DataLoader(Clips(), 4, num_workers=1, persistent_workers=True)
    assert remarks(lambda: list(loader)) == []
    assert [batch.shape for batch in loader] == [(4, 3)] * 3


def test_an_index_is_the_whole_data_sets_and_not_a_splits():
    (split,) = torch.utils.data.random_split(Clips(silent=9), [12], torch.Generator().manual_seed(0))
    assert split.indices.index(9) != 9
    assert diagnose(lambda: train_on(DataLoader(split, 4))).samples.indices == ("9",)

    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(whynan.NonFiniteError) as caught:
        for batch in whynan.watch(DataLoader(split, 4), model, optimizer):
            model(batch).sum().backward()
            optimizer.step()
    assert caught.value.finding.samples.indices == ("9",)
