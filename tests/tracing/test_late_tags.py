"""After a healthy pass, nodes are tagged with their lines only when needed. The findings are the same."""

import gc
import queue
import threading

import pytest
import torch
from traced_runs import leaf

import whynan
from whynan.torch_internals.dispatch import untraced


def healthy_pass():
    leaf(1.0).exp().sum().backward()


def bad_gradient(x):
    x.mul(2).sqrt().sum().backward()


def bad_loss(x):
    x.log().mean().backward()


def masked_branch(x):
    torch.where(x > 0, x.log(), 0).sum().backward()


def overwritten(x):
    y = x.exp()
    y += 1
    y.sum().backward()


def graph_that_outlives_other_passes(x):
    root = x.sqrt()
    for _ in range(3):
        y = leaf(1.0)
        for _ in range(20):
            y = y * 1
        y.sum().backward()
    root.sum().backward()


def pass_on_another_thread(x):
    loss = x.sqrt().sum()
    thread = threading.Thread(target=loss.backward)
    thread.start()
    thread.join()


def second_output_of_a_kept_graph(x):
    root = x.sqrt()
    root.detach().mul(leaf(1.0, 1.0)).sum().backward()
    torch.autograd.grad(root.sum(), x)


def findings_of(step, healthy_passes):
    with whynan.trace(on_failure="warn") as session:
        for _ in range(healthy_passes):
            healthy_pass()
        step(leaf(0.0, 4.0))
    return session.findings


@pytest.mark.parametrize(
    "step",
    [
        bad_gradient,
        bad_loss,
        masked_branch,
        graph_that_outlives_other_passes,
        pass_on_another_thread,
        second_output_of_a_kept_graph,
    ],
)
def test_a_fault_after_healthy_passes_is_told_as_in_a_first_pass(step):
    (first,), (later,) = (findings_of(step, count) for count in (0, 2))
    assert first.origin.function == step.__name__
    assert later == first


def test_an_overwritten_tensor_is_traced_to_the_op_that_saved_it():
    with pytest.raises(whynan.NonFiniteError) as caught, whynan.trace():
        healthy_pass()
        overwritten(leaf(0.0))
    assert [each.source.strip() for each in caught.value.finding.related] == ["y = x.exp()"]


@pytest.mark.parametrize("collects", [True, False])
def test_the_garbage_collector_is_left_as_it_was(collects):
    (gc.enable if collects else gc.disable)()
    try:
        with whynan.trace():
            healthy_pass()
        assert gc.isenabled() == collects
    finally:
        gc.enable()


@pytest.mark.parametrize("is_traced", [True, False])
def test_another_threads_node_does_not_get_a_line_of_the_main_threads(is_traced):
    """Each thread numbers its own nodes, so the worker catches up until the numbers collide."""
    wanted, made, x = queue.Queue(), queue.Queue(), leaf(0.0)

    def work():
        target = wanted.get()
        with untraced():  # There may be a million to go.
            while torch._C._autograd._get_sequence_nr() < target:
                x.view(1)
        made.put(x.sqrt())
        wanted.get()

    worker = threading.Thread(target=work)
    if not is_traced:
        worker.start()
    with whynan.trace(on_failure="warn") as session:
        if is_traced:
            worker.start()
        healthy_pass()
        wanted.put(torch._C._autograd._get_sequence_nr())
        metric = leaf(1.0).sqrt()
        made.get().backward()
        wanted.put(None)
    worker.join()
    (finding,) = session.findings
    assert metric == 1 and "metric" not in str(finding)
