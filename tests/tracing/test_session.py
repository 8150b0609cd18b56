"""`whynan.trace` itself: its options, its error, and what it leaves behind."""

import contextlib
import gc
import io
import pickle
import threading
import traceback
import weakref

import pytest
import torch
from torch import nn
from traced_runs import diagnose, failure, leaf, mark, remarks

import whynan
from whynan.faults import InternalFault


def fail():
    x = leaf(0.0, 4.0)
    x.sqrt().sum().backward()  # origin


def test_the_error_carries_the_report_and_survives_pickling():
    error = failure(fail)
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, RuntimeError)
    assert (copy.finding, str(copy)) == (error.finding, str(error))
    assert "x.sqrt().sum().backward()" in str(error)


def test_a_sweep_carries_on_after_a_failure():
    outcomes = []
    for value in (0.0, 1.0, -1.0, 2.0):
        try:
            with whynan.trace():
                leaf(value).sqrt().sum().backward()
            outcomes.append(None)
        except whynan.NonFiniteError as error:
            outcomes.append(error.finding.cause)
    assert outcomes == ["singular-gradient", None, "domain", None]


def test_warn_reports_each_origin_once_and_goes_on(capsys):
    with whynan.trace(on_failure="warn") as session:
        for _ in range(3):
            fail()
            leaf(-1.0).log().sum().backward()  # other
    assert [mark(finding.origin) for finding in session.findings] == ["origin", "other"]
    assert capsys.readouterr().err.count("whynan:") == 2


def test_pdb_stops_in_the_users_frame(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("p x.tolist()\ncontinue\n"))
    with whynan.trace(on_failure="pdb"):
        fail()
    assert "[0.0, 4.0]" in "".join(capsys.readouterr())


def test_traces_nest():
    with whynan.trace() as outer:
        diagnose(fail)
        assert outer.findings == []
        with pytest.raises(whynan.NonFiniteError):
            fail()


@pytest.mark.filterwarnings("ignore:Anomaly Detection", "ignore:Error detected")
def test_detect_anomaly_is_suspended_and_restored():
    def harmless():
        x = leaf(-1.0, 1.0)
        x.relu().sqrt().sum().backward()

    with torch.autograd.detect_anomaly():
        with whynan.trace() as session:
            harmless()
            with torch.autograd.detect_anomaly():
                harmless()
        assert ["detect_anomaly is suspended" in note for note in session.notes] == [True]
        with pytest.raises(RuntimeError, match="returned nan values"):
            leaf(-1.0).sqrt().sum().backward()
    assert not torch.is_anomaly_enabled()


def test_user_code_makes_a_package_count_as_ones_own():
    ot = pytest.importorskip("ot")

    def program():
        whynan.check(ot.utils.cost_normalization(torch.zeros(2, 2), "max"))  # origin

    assert diagnose(program).origin.library.file.endswith("utils.py")
    origin = failure(program, user_code=["ot"]).finding.origin
    assert origin.file.endswith("utils.py")
    assert origin.library is None


def test_without_an_evidence_budget_the_line_is_still_right():
    finding = diagnose(fail, evidence_budget=0)
    assert finding.cause == "singular-gradient"
    assert "evidence budget" in finding.notes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_failure": "skip"}, "on_failure must be"),
        ({"evidence_budget": -1}, "number of bytes"),
        ({"user_code": [torch]}, "package names"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        whynan.trace(**options)


def broken(*_):
    raise ZeroDivisionError("a bug in whynan")


def test_a_fault_while_tracing_does_not_break_the_run(monkeypatch, faults_become_notes):
    monkeypatch.setattr("whynan.tracing.propagation.follow", broken)
    with whynan.trace() as session:
        result = torch.zeros(2).log().exp()
    assert result.tolist() == [0, 0]
    assert "could not follow log (ZeroDivisionError" in session.notes[0]


def test_a_fault_in_a_rule_still_leaves_the_line(monkeypatch, faults_become_notes):
    monkeypatch.setattr("whynan.session.explainer.explain_origin", broken)
    with pytest.raises(whynan.NonFiniteError) as caught, whynan.trace() as session:
        fail()
    assert (mark(caught.value.finding.origin), caught.value.finding.cause) == ("origin", None)
    assert "could not work out the cause" in session.notes[0]


def test_a_fault_does_not_hide_the_users_exception(monkeypatch, faults_become_notes):
    monkeypatch.setattr("whynan.symptoms.exceptions.symptom_behind", broken)
    with pytest.raises(KeyError, match="mine"), whynan.trace():
        raise KeyError("mine")


def test_in_strict_mode_a_fault_is_raised(monkeypatch):
    monkeypatch.setattr("whynan.tracing.propagation.follow", broken)
    with pytest.raises(InternalFault, match="a bug in whynan"), whynan.trace():
        torch.zeros(2).log()


def state_of_torch():
    owners = (torch, torch.Tensor, torch.autograd, nn.Module, torch.amp.GradScaler, threading.Thread)
    owners += (torch.autograd.function.BackwardCFunction, torch.utils.data.dataloader._BaseDataLoaderIter)
    functions = {(o, name): id(value) for o in owners for name, value in vars(o).items() if callable(value)}
    hooks = torch.optim.Optimizer.profile_hook_step.__globals__
    counts = [len(hooks[f"_global_optimizer_{when}_hooks"]) for when in ("pre", "post")]
    return functions, counts, torch._C._len_torch_dispatch_stack(), torch.is_grad_enabled()


def test_on_leaving_torch_is_as_it_was():
    failure(fail)  # whatever torch imports late
    before = state_of_torch()
    with whynan.trace():
        assert state_of_torch() != before
    failure(fail)
    assert state_of_torch() == before


def test_nothing_is_kept_alive_afterwards():
    kept = []

    def program():
        model = nn.Linear(2, 2)
        output = model(torch.ones(2)).masked_fill(torch.tensor([True, False]), -torch.inf)
        output.softmax(0)[1].backward()
        kept.extend(map(weakref.ref, [model, output.untyped_storage(), model.weight.untyped_storage()]))

    remarks(program)
    gc.collect()
    assert [reference() for reference in kept] == [None] * 3


def test_check_searches_lists_and_dicts_to_any_depth():
    state = {"average": torch.ones(2)}
    checkpoints = [{"optimizers": [{"state": {0: state}}]}]
    checkpoints.append(checkpoints)
    whynan.check(checkpoints)
    state["average"][1] = torch.nan
    with pytest.raises(whynan.NonFiniteError) as caught:
        whynan.check(checkpoints)
    assert caught.value.finding.symptom.text.endswith("NaN in 1 of 2 elements")


def fail_under_guard():
    x = leaf(0.0)
    whynan.guard(None, torch.optim.SGD([x]))(lambda: x.sqrt().sum().backward())()


def fail_under_watch():
    x = leaf(0.0)
    optimizer = torch.optim.SGD([x])
    for _ in whynan.watch(range(1), None, optimizer):
        x.sqrt().sum().backward()
        optimizer.step()


@pytest.mark.parametrize("program", [fail_under_guard, fail_under_watch, None])
def test_the_traceback_has_none_of_whynans_frames(program):
    with pytest.raises(whynan.NonFiniteError) as caught, contextlib.ExitStack() as stack:
        program() if program else (stack.enter_context(whynan.trace()), fail())
    modules = [frame.f_globals["__name__"] for frame, _ in traceback.walk_tb(caught.value.__traceback__)]
    assert not [module for module in modules if module.startswith("whynan")]
