"""guard and watch with torch.compile."""

import pytest
import torch
from watched_runs import assert_identical, batches, line_of, loss_of, make, state_of, step_of

import whynan


class Backend:
    """Counts the graphs that it is given, and their runs."""

    def __init__(self, spoil_at=None):
        self.graphs = self.runs = 0
        self._spoil_at = spoil_at

    def __call__(self, graph, inputs):
        self.graphs += 1

        def run(*args):
            self.runs += 1
            results = graph(*args)
            return [each * torch.nan for each in results] if self.runs == self._spoil_at else results

        return run


@pytest.fixture(autouse=True)
def no_compiled_code_is_left():
    yield
    torch.compiler.reset()


def compiled_model(model, optimizer, backend):
    return step_of(torch.compile(model, backend=backend, fullgraph=True), optimizer)


def compiled_step(model, optimizer, backend):
    return torch.compile(step_of(model, optimizer), backend=backend)


def compiled_update(model, optimizer, backend):
    update = torch.compile(lambda: optimizer.step(), backend=backend)

    def step(batch):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        update()

    return step


@pytest.mark.parametrize("build", [compiled_model, compiled_step, compiled_update])
def test_compiled_code_stays_compiled_is_replayed_eagerly_and_runs_compiled_again(run, build):
    model, optimizer = make(torch.optim.SGD)
    step = build(model, optimizer, plain := Backend())
    for batch in batches(22):
        step(batch)
    expected = state_of(model, optimizer)
    torch.compiler.reset()

    model, optimizer = make(torch.optim.SGD)
    step, data = build(model, optimizer, backend := Backend()), batches(22)
    run(step, data[:2], model, optimizer)
    with torch.compiler.set_stance("fail_on_recompile"):
        run(step, data[2:], model, optimizer)
    assert (backend.graphs, backend.runs) == (plain.graphs, plain.runs)

    with pytest.raises(whynan.NonFiniteError) as caught:
        run(step, batches(1, bad=[0]), model, optimizer)
    assert "torch.log(shift)" in line_of(caught.value.finding.origin)
    assert_identical(state_of(model, optimizer), expected)

    runs = backend.runs
    with torch.compiler.set_stance("fail_on_recompile"):
        run(step, data, model, optimizer)
    assert backend.runs - runs == plain.runs


def test_a_failure_of_the_compiled_code_alone_is_the_finding(run):
    model, optimizer = make()
    with pytest.raises(whynan.NonFiniteError, match="only the compiled code fails") as caught:
        run(compiled_model(model, optimizer, Backend(spoil_at=3)), batches(5), model, optimizer)
    assert (caught.value.finding.origin, caught.value.finding.step) == (None, 2)


def test_a_guarded_step_can_itself_be_compiled():
    model, optimizer = make(torch.optim.SGD)
    guarded = whynan.guard(model, optimizer, on_failure="skip")(step_of(model, optimizer))
    step = torch.compile(guarded, backend=(backend := Backend()))
    for batch in batches(5, bad=[2]):
        step(batch)
    assert [finding.origin.op for finding in guarded.findings] == ["log"] and backend.runs >= 5
