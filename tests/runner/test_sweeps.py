"""A program that runs several jobs, and catches what they raise."""

import os
import traceback

import pytest
import torch

import whynan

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
    assert "\nStep 8\n" in result.stderr


def reports_in(result):
    return (result.stdout + result.stderr).count("[divide-by-zero]")


@MODES
@pytest.mark.parametrize(
    "handler",
    [
        "traceback.print_exc()",
        "logging.exception('the job failed')",
        "print(error)",
        "print(repr(error))",
        "traceback.print_exc(); raise",
        "traceback.print_exception(ExceptionGroup('sweep', [error]))",
        "pass",
        "assert 'out of memory' not in str(error)",
        "logging.basicConfig(filename='log'); logging.exception('the job failed')",
    ],
)
def test_a_caught_error_is_reported_once_whether_or_not_the_program_shows_it(handler, mode, write, run):
    write(SWEEP.replace("HANDLER", handler))
    result = run(*mode, "train.py")
    assert (result.returncode, reports_in(result)) == (3, 1)
    assert "/whynan/" not in result.stderr


@pytest.mark.parametrize("handler", ["print(error)", "pass"])
def test_so_is_one_from_a_pools_worker(handler, write, run):
    write(f"""
        import multiprocessing
        import torch

        def job(_):
            torch.zeros(1, requires_grad=True).log().backward()

        try:
            with multiprocessing.get_context("fork").Pool(1) as pool:
                pool.map(job, [0])
        except Exception as error:
            {handler}
    """)
    result = run("train.py")
    assert (result.returncode, reports_in(result)) == (3, 1)


def test_the_programs_own_tracebacks_are_pythons(write, run, python):
    write("""
        import logging, threading, traceback
        import torch

        def fail():
            torch.nn.Sequential(torch.nn.Linear(2, 2))(torch.ones(3))

        try:
            try:
                fail()
            except RuntimeError as error:
                traceback.print_exc()
                raise ValueError("no model") from error
        except ValueError:
            logging.exception("failed")
        threading.Thread(target=fail, name="worker").start()
    """)
    assert run("train.py").stderr == python("train.py").stderr


def test_a_trace_leaves_its_frames_out_of_tracebacks_too():
    def fail():
        torch.nn.Linear(2, 2)(torch.ones(3))

    with pytest.raises(RuntimeError) as escaped, whynan.trace():
        with pytest.raises(RuntimeError) as caught:
            fail()
        inside = traceback.format_exception(caught.value)
        fail()
    for rows in inside, traceback.format_exception(escaped.value):
        assert "in fail" in "".join(rows) and os.path.dirname(whynan.__file__) not in "".join(rows)


def test_fix_counts_the_steps_of_all_jobs(write, python):
    write(SWEEP.replace("HANDLER", "raise").replace("job(-1)", "for _ in range(4): job(-1)"))
    result = python("-m", "whynan", "fix", "--steps", "50", "train.py")
    assert (result.returncode, "before the failure at step 168" in result.stderr) == (2, True)
