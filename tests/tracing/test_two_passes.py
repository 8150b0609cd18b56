"""A backward pass may be tried untraced and then run again. No program can tell."""

import contextlib
import random
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from traced_runs import assert_unchanged, diagnose, leaf

import whynan


def warm_up():
    """Run a pass, so that hooks which were registered earlier are no longer news."""
    leaf(1.0).exp().sum().backward()


class Counted(torch.autograd.Function):
    @staticmethod
    def forward(node, values, calls):
        node.calls = calls
        return values.clone()

    @staticmethod
    def backward(node, gradient):
        node.calls.append("function")
        return gradient, None


class CountedInPlace(Counted):
    @staticmethod
    def forward(node, values, calls):
        node.calls = calls
        node.mark_dirty(values)
        return values


def tensor_hook(x, calls):
    (y := x * 2).register_hook(lambda gradient: calls.append("tensor"))
    return y


def node_hook(x, calls):
    (y := x * 2).grad_fn.register_hook(lambda *gradients: calls.append("node"))
    return y


def old_leaf_hook(x, calls):
    x.register_hook(lambda gradient: calls.append("leaf"))
    warm_up()
    return x * 2


def accumulation_hook(x, calls):
    x.register_post_accumulate_grad_hook(lambda weight: calls.append(weight.grad.isfinite().tolist()))
    warm_up()
    return x * 2


def hook_on_an_older_graph(x, calls):
    y = tensor_hook(x, calls)
    warm_up()
    return y * 1


def hook_from_before_the_last_pass(x, calls):
    y = node_hook(x, calls)
    torch.autograd.grad(y.sum(), x, retain_graph=True)
    return y


def custom_function(x, calls):
    return Counted.apply(x * 2, calls)


def custom_function_on_a_view(x, calls):
    y = x * 2
    CountedInPlace.apply(y[:1], calls)
    return y


def recomputed(x, calls, use_reentrant=False):
    return checkpoint(lambda x: calls.append("forward") or x * x, x * 2, use_reentrant=use_reentrant)


def reentrant(x, calls):
    return recomputed(x, calls, use_reentrant=True)


def saving_hooks(x, calls):
    with torch.autograd.graph.saved_tensors_hooks(
        torch.detach, lambda saved: calls.append("unpack") or saved
    ):
        return x * x


def hook_on_a_saved_tensor(x, calls):
    y = x * x
    y.grad_fn._raw_saved_self.register_hooks(torch.detach, lambda saved: calls.append("unpack") or saved)
    return y


def retained(x, calls):
    (y := x * 2).retain_grad()
    calls.append(lambda: y.grad.tolist())
    return y


WITNESSES = [
    tensor_hook,
    node_hook,
    old_leaf_hook,
    accumulation_hook,
    hook_on_an_older_graph,
    hook_from_before_the_last_pass,
    custom_function,
    custom_function_on_a_view,
    recomputed,
    reentrant,
    saving_hooks,
    hook_on_a_saved_tensor,
    retained,
]


@pytest.mark.parametrize("fails", [False, True], ids=["clean", "failing"])
@pytest.mark.parametrize("witness", WITNESSES)
def test_a_witness_sees_one_pass(witness, fails):
    def program():
        warm_up()
        calls, x = [], leaf(0.0 if fails else 1.0, 4.0)
        with contextlib.suppress(whynan.NonFiniteError):
            witness(x, calls).sqrt().sum().backward()
        return str([call() if callable(call) else call for call in calls]), str(x.grad)

    plain = program()
    with whynan.trace() as session:
        assert program() == plain
    assert bool(session.findings) == fails


def test_a_profiler_sees_one_pass():
    with whynan.trace():
        warm_up()
        loss = leaf(1.0).exp().sum()
        with torch.profiler.profile() as profile:
            loss.backward()
    assert [event.name for event in profile.events()].count("ExpBackward0") == 1


def test_the_graph_is_freed_as_it_is_in_plain_torch():
    with whynan.trace(evidence_budget=1 << 20):
        warm_up()
        data = torch.ones(4)
        loss, saved = (leaf(1.0) * data).exp().sum(), weakref.ref(data)
        del data
        assert saved() is not None
        loss.backward()
        assert saved() is None
        with pytest.raises(RuntimeError, match="through the graph a second time"):
            loss.backward()


def shared_gradient():
    a, b = leaf(1.0, 2.0), leaf(3.0, 4.0)
    (a + b).exp().sum().backward()
    a.grad.mul_(2)
    return a.grad, b.grad


def gradient_and_its_view():
    a, b, c = torch.ones(1, 4, requires_grad=True), leaf(1.0, 2.0, 3.0, 4.0), leaf(1.0, 2.0)
    for _ in range(2):
        (a + b.unsqueeze(0) + torch.cat([c, c * 2])).square().sum().backward()
    return a.grad, b.grad, c.grad


def seeded_by_a_gradient():
    a, b = leaf(1.0, 2.0), leaf(3.0, 4.0)
    a.exp().sum().backward()
    (a + b * 2).backward(a.grad)
    return a.grad, b.grad


def retyped_meanwhile():
    x = leaf(1.0, 2.0)
    loss = (x * 2).sum()
    x.data = x.data.double()
    (loss + (x * 3).sum()).backward()
    return x.grad


def accumulated():
    x = leaf(1.0, 2.0)
    loss = x.exp().sum()
    loss.backward(retain_graph=True)
    first = x.grad
    loss.backward()
    return x.grad, x.grad is first


def chosen_inputs():
    a, b, unused = leaf(1.0), leaf(2.0), leaf(3.0)
    (middle := a * b).exp().backward(inputs=[a, unused], retain_graph=True)
    middle.exp().backward(inputs=[middle])
    return a.grad, middle.grad, b.grad is None, unused.grad is None


def several_roots():
    x = leaf(1.0, 2.0)
    torch.autograd.backward([x.exp(), x.sum(), x], [torch.tensor([1.0, -1.0]), None, torch.ones(2)])
    return x.grad


def returned():
    a, unused = leaf(1.0), leaf(3.0)
    gradients = torch.autograd.grad((middle := a * 2).exp(), [a, middle, unused], allow_unused=True)
    return gradients[:2], gradients[2] is None, a.grad is None


def layouts():
    layer = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
    table, bias = nn.Embedding(4, 2, sparse=True), torch.zeros(2, 3).t().requires_grad_()
    (layer(torch.randn(1, 2, 3, 3)).sum() + table(torch.tensor([1])).sum() + bias.sum()).backward()
    return layer.weight.grad, layer.weight.grad.stride(), bias.grad.stride(), table.weight.grad.to_dense()


def frozen_meanwhile():
    a, b = leaf(1.0), leaf(2.0)
    loss = a * b
    b.requires_grad_(False)
    with torch.no_grad():
        loss.backward()
    return a.grad, b.grad is None


@pytest.mark.parametrize(
    "program",
    [
        shared_gradient,
        gradient_and_its_view,
        seeded_by_a_gradient,
        retyped_meanwhile,
        accumulated,
        chosen_inputs,
        several_roots,
        returned,
        layouts,
        frozen_meanwhile,
    ],
)
def test_the_gradients_are_those_of_plain_torch(program):
    assert_unchanged(lambda: (warm_up(), program())[1])


COMBINATIONS = [
    lambda a, b: a + b,
    lambda a, b: a - b.flip(0),
    lambda a, b: a * b,
    lambda a, b: (a.view(1, 4) + b).squeeze(0),
    lambda a, b: (a.view(2, 2).t() + b.view(2, 2)).reshape(4),
    lambda a, b: torch.cat([a[:2], b[2:]]),
    lambda a, b: torch.stack([a, b]).sum(0),
    lambda a, b: torch.cat([a, b])[2:6],
    lambda a, b: a.clone().add_(b),
    lambda a, b: a + b.sum(),
]


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs_share_and_accumulate_gradients_as_in_plain_torch(seed):
    def program():
        chooser, results = random.Random(seed), []
        for _ in range(25):
            leaves = [
                torch.rand(shape, requires_grad=True) for shape in chooser.choices([4, (1, 4), (2, 2)], k=4)
            ]
            for _ in range(2):
                values = [each if each.dim() == 1 else each.view(4) for each in leaves]
                while len(values) > 1:
                    chooser.shuffle(values)
                    values.append(chooser.choice(COMBINATIONS)(values.pop(), values.pop()))
                values[0].sin().sum().backward()
                results.append([each.grad.mul_(0.5).clone() for each in leaves])
        return results

    assert_unchanged(program)


def test_an_unused_input_is_still_an_error():
    with whynan.trace(), pytest.raises(RuntimeError, match="not have been used"):
        torch.autograd.grad(leaf(1.0).exp(), leaf(1.0))


def test_a_failing_pass_adds_its_gradients_once():
    with whynan.trace(on_failure="warn") as session:
        x = leaf(0.0, 4.0)
        x.sum().backward()
        x.sqrt().sum().backward()
    assert x.grad.tolist() == [torch.inf, 1.25]
    assert session.findings[0].cause == "singular-gradient"


def test_a_sum_of_finite_gradients_that_overflows_is_found():
    def program():
        x = leaf(0.5, dtype=torch.float16)
        for _ in range(2):
            (x * 40000).sum().backward()  # origin

    assert diagnose(program).cause == "overflow"
