"""What `whynan run --watch` traces, and what it notices outside the training steps."""

import contextlib
import threading

import pytest
import torch
from attached_runs import BAD, STEPS, attached, failure_of, inputs, is_marked, is_traced, learner, update
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.data import DataLoader
from watched_runs import assert_identical

pytestmark = [pytest.mark.usefixtures("left_as_it_was"), pytest.mark.filterwarnings("ignore")]


def traced_steps(model, optimizer):
    seen = []
    for x in inputs():
        seen.append(is_traced())
        update(optimizer, model(x).sum())
    return [step for step, was_traced in enumerate(seen) if was_traced]


def test_only_the_first_three_steps_are_traced():
    with attached():
        assert traced_steps(*learner()) == [0, 1, 2]


def test_trace_from_traces_to_the_end():
    with attached(trace_from=BAD):
        assert traced_steps(*learner()) == [0, 1, 2, *range(BAD, STEPS)]


def test_a_step_that_is_never_reached_is_mentioned():
    with attached(trace_from=1000) as session:
        traced_steps(*learner())
    assert session.notes == ["the run ended before step 1000, so --trace-from traced nothing."]


def test_a_fault_in_the_set_up_is_named():
    def program():
        table = torch.zeros(6, 4) / torch.zeros(4)  # origin
        model, optimizer = learner()
        for x in inputs():
            update(optimizer, model(x + table).sum())

    assert is_marked(failure_of(program))


@pytest.mark.parametrize("method", ["tolist", "numpy", "item", "__bool__"])
def test_a_subclass_finds_a_method_in_the_table_that_it_made_in_the_set_up(method):
    with attached():
        table = {getattr(torch.Tensor, method): True}

        class Answering(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                return table.get(function, False)

        tensor = torch.zeros(()).as_subclass(Answering)
        traced_steps(*learner())
        assert getattr(tensor, method)() is True


class Traced(torch.utils.data.Dataset):
    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        return is_traced()


def test_a_thread_that_trains_ends_the_tracing_too():
    seen = []
    with attached():
        (thread := threading.Thread(target=lambda: seen.extend(traced_steps(*learner())))).start()
        thread.join()
    assert seen == [0, 1, 2, 3]  # The mode is idle in step 3, and is taken off when the model is called.


def test_a_single_pass_with_no_optimizer_is_explained():
    assert is_marked(failure_of(lambda: torch.zeros(1, requires_grad=True).sqrt().sum().backward()))  # origin


def test_no_worker_or_daemon_stays_traced():
    with attached():
        in_worker = [bool(each) for each in DataLoader(Traced(), num_workers=1)]
        (thread := threading.Thread(target=lambda: in_worker.append(is_traced()), daemon=True)).start()
        thread.join()
    assert in_worker == [True] * 3 + [False] * (STEPS - 2)


class Logged(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, x):
        hidden = self.first(x.log())  # origin
        return self.second(hidden * hidden.detach().abs().max().item() ** 0 * len(x[0].tolist()))


def compile_model(model, backend):
    return torch.compile(model, backend=backend)


def compile_function(model, backend):
    return torch.compile(lambda x: model(x) * 1, backend=backend)


def compile_in_place(model, backend):
    model.compile(backend=backend)
    return model


@pytest.mark.parametrize("compile_", [compile_model, compile_function, compile_in_place])
def test_compiled_code_is_compiled_as_it_would_be_and_still_explained(compile_):
    def run(data):
        torch.compiler.reset()
        torch.manual_seed(0)
        model, counter = Logged(), CompileCounter()
        optimizer, compiled = torch.optim.Adam(model.parameters()), compile_(model, counter)
        for x in data:
            update(optimizer, compiled(x).sum())
            assert not is_traced() or x.min() < 0
        return model.state_dict(), counter.frame_count, counter.op_count

    plain = run(inputs())
    with attached():
        assert_identical(run(inputs()), plain)
    assert is_marked(failure_of(run, inputs(BAD)))


def test_a_whole_graph_is_not_broken():
    model, counter = learner()[0].eval(), CompileCounter()
    torch.compiler.reset()
    with attached(), torch._dynamo.config.patch(capture_scalar_outputs=True):
        torch.compile(lambda x: model(x) * x.sum().item(), backend=counter, fullgraph=True)(inputs()[0])
    assert counter.frame_count == 1


def infer(model, use, data, mode=torch.no_grad):
    with mode():
        return [use(model(x)) for x in data]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, contextlib.nullcontext])
@pytest.mark.parametrize("use", [lambda y: y.argmax(0), lambda y: y.sum().item(), lambda y: y.tolist()])
def test_a_nan_late_in_an_inference_is_explained_and_the_run_goes_on(use, mode):
    with attached() as session:
        assert not infer(Logged(), lambda _: is_traced(), inputs(count=50), mode)[-1]
        results = infer(Logged(), use, inputs(150, count=200), mode)
        assert not is_traced() and len(results) == 200
    (finding,) = session.findings
    assert is_marked(finding)


def test_a_nan_that_is_masked_afterwards_runs_nothing_again():
    class Counting(nn.Linear):
        def forward(self, x):
            calls.append(x)
            return super().forward(x.log())

    calls = []
    with attached() as session:
        infer(Counting(4, 1), lambda y: y.nan_to_num().sum().item(), inputs(slice(None), count=1100))
    assert (session.findings, len(calls)) == ([], 1100)
    assert "Counting returns NaN" in session.unchecked["outputs"]


def test_a_model_whose_hook_collects_is_not_called_again():
    model, collected = Logged(), []
    model.first.register_forward_hook(lambda *_: collected.append(1))
    with attached() as session:
        infer(model, lambda y: y.tolist(), inputs(90, count=100))
    (finding,) = session.findings
    assert (finding.origin, finding.headline, len(collected)) == (None, "Logged returned NaN or Inf", 100)


def evaluating(metric):
    model, optimizer = learner()
    for step, x in enumerate(inputs()):
        update(optimizer, model(x).sum())
        with torch.no_grad():
            print(f"{metric(model(x).abs().mean(), step):.3f}")


@pytest.mark.parametrize("power", [0, 1], ids=["inf", "NaN"])
def test_a_bad_metric_is_noticed_and_the_command_explains_it(power):
    def metric(error, step):
        return error * (step - BAD) ** power / (step - BAD)  # origin

    with attached() as session:
        evaluating(metric)
    (finding,) = session.findings
    assert finding.origin is None and f"--trace-from {BAD + 1} " in finding.fix.text
    with attached(trace_from=BAD + 1) as session:
        evaluating(metric)
    assert is_marked(session.findings[0])


def test_an_infinity_that_may_be_meant_is_listed_as_unchecked():
    with attached() as session:
        traced_steps(*learner())
        assert torch.tensor(torch.inf).item() > 0
    assert session.findings == [] and "inf was read into Python" in session.unchecked["read"]


def test_a_program_that_trains_in_no_way_that_is_seen_is_told_so():
    with attached() as session:
        infer(Logged(), torch.sum, inputs(count=100))
    assert "No backward pass or update was seen" in session.unchecked["training"]


def test_a_finding_with_a_line_comes_before_one_without():
    with attached() as session:
        model, optimizer = learner()
        for x in inputs():
            update(optimizer, model(x).sum())
        model.eval()
        with torch.no_grad():
            for beta in torch.linspace(0.6, 0.1, 4):
                x = x - model(x).mean() + beta.log() ** 0.5  # origin
            x.numpy()

    assert is_marked(session.findings[0])
