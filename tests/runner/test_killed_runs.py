"""A finding is on disk as soon as it is made, and no earlier report passes for this run's."""

import json
import os
import signal
import time

import pytest

FINDING = "torch.zeros(1, requires_grad=True).sqrt().backward()"
OTHER_FINDING = "torch.zeros(1, requires_grad=True).log().backward()"
KILL = "os.kill(os.getpid(), 9)"
EARLIER = '{"schema": 1, "findings": [], "command": "an earlier run"}'
WATCHED = """
    import os, torch
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    try:
        for x in torch.utils.data.DataLoader(torch.tensor([[1.0], [0.0], [1.0]])):
            model(x.log()).sum().backward()
            optimizer.step()
    finally:
        os.kill(os.getpid(), 9)
"""


def ops(result):
    return sorted(finding["origin"]["op"] for finding in result.findings)


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        (KILL, -signal.SIGKILL),
        ("os.kill(os.getpid(), 15)", -signal.SIGTERM),
        ("os.abort()", -signal.SIGABRT),
        ("os.kill(os.getpid(), 11)", -signal.SIGSEGV),
        ("os._exit(7)", 7),
        ("os.execv(sys.executable, [sys.executable, '-c', ''])", 0),
    ],
)
def test_a_finding_outlives_the_process(ending, status, write, run, tmp_path):
    no_core = "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"
    write(f"import os, resource, sys, torch\n{no_core}\n{FINDING}\n{ending}")
    result = run("--on-failure", "warn", "--html", "page.html", "train.py")
    assert (result.returncode, ops(result), result.report["complete"]) == (status, ["sqrt"], False)
    page = (tmp_path / "page.html").read_text()
    assert "sqrt" in page and "it was killed" in page


@pytest.mark.parametrize("options", ["", "--watch"])
def test_it_is_there_before_the_program_hears_of_it(options, write, run):
    write(WATCHED)
    result = run(*options.split(), "train.py")
    assert (result.returncode, ops(result)) == (-signal.SIGKILL, ["log"])


def test_so_is_that_of_a_watched_child(write, run):
    write(WATCHED, "job.py")
    write("""
        import multiprocessing, torch
        process = multiprocessing.get_context("fork").Process(target=__import__, args=["job"])
        process.start(), process.join()
    """)
    assert ops(run("--watch", "train.py")) == ["log"]


def test_so_is_that_of_a_step_which_the_programs_own_guard_skips(write, run):
    write(f"""
        import os, torch, whynan
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())

        @whynan.guard(model, optimizer, on_failure="skip")
        def step(x):
            model(x.log()).sum().backward()
            optimizer.step()

        step(torch.zeros(1))
        {KILL}
    """)
    result = run("--watch", "train.py")
    assert (result.returncode, ops(result)) == (-signal.SIGKILL, ["log"])


@pytest.mark.parametrize("options", ["", "--watch"])
def test_it_is_there_before_the_debugger_opens(options, write, run):
    write(
        WATCHED.replace("import os,", "import os, pdb; pdb.Pdb.interaction = lambda *_: os._exit(5); import")
    )
    result = run(*options.split(), "--on-failure", "pdb", "train.py")
    assert (result.returncode, ops(result)) == (5, ["log"])


def test_an_earlier_report_is_replaced_as_the_run_starts(write, python, tmp_path):
    write(f"import os\n{KILL}")
    report, page = write(EARLIER, "report.json"), write(EARLIER, "page.html")
    assert "found no NaN" in python("-m", "whynan", "show", report).stdout
    python("-m", "whynan", "run", "--json", report, "--html", page, "train.py")
    assert json.loads(report.read_text())["complete"] is False
    for text in page.read_text(), python("-m", "whynan", "show", report).stdout:
        assert "report is incomplete" in text and "found no NaN" not in text


@pytest.mark.parametrize("program", ["missing.py", "-m json.missing", "--on-failure skip train.py", "."])
def test_a_usage_error_leaves_it(program, write, python, tmp_path):
    write("")
    report = write(EARLIER, "report.json")
    before = report.stat().st_mtime_ns
    result = python("-m", "whynan", "run", "--json", report, "--html", "page.html", *program.split())
    assert (result.returncode, report.read_text(), report.stat().st_mtime_ns) == (2, EARLIER, before)
    assert not (tmp_path / "page.html").exists()


@pytest.mark.parametrize("is_this_jobs", [True, False])
def test_a_late_rank_replaces_only_another_jobs_report(is_this_jobs, write, python, tmp_path):
    write(f"import os\n{KILL}")
    report, error_file = write(EARLIER, "report.json"), write("", "attempt_0/1/error.json")
    os.utime(report, 2 * (time.time() + (5 if is_this_jobs else -5),))
    environment = {**os.environ, "TORCHELASTIC_ERROR_FILE": str(error_file)}
    python("-m", "whynan", "run", "--json", report, "train.py", env=environment)
    assert (report.read_text() == EARLIER) == is_this_jobs


def test_stdout_gets_one_document_even_if_it_is_a_file(write, run):
    write(f"import torch\n{FINDING}\n{OTHER_FINDING}")
    result = run("--on-failure", "warn", "--html", "/dev/stdout", "train.py")
    assert result.stdout.count("</html>") == 1 and "it was killed" not in result.stdout


def test_so_does_a_pipe(write, python):
    write("")
    assert json.loads(python("-m", "whynan", "run", "--json", "/dev/stdout", "train.py").stdout)["complete"]


def test_a_symptom_that_repeats_is_written_once(write, run):
    write(f"""
        import os, torch
        versions = set()
        for _ in range(20):
            {FINDING}
            versions.add(os.stat("report.json").st_mtime_ns)
        print(len(versions))
    """)
    result = run("--on-failure", "warn", "train.py")
    assert (result.stdout, result.report["complete"]) == ("1\n", True)


def test_a_write_that_fails_is_mentioned_once_and_the_training_goes_on(write, run):
    write(f"""
        import os, torch
        os.rename("out", "away")
        {FINDING}
        {OTHER_FINDING}
        os.rename("away", "out")
    """)
    page = write("", "out/page.html")
    result = run("--on-failure", "warn", "--html", page, "train.py")
    assert (ops(result), result.stderr.count("could not write")) == (["log", "sqrt"], 1)
    assert "sqrt" in page.read_text()


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize(
    ("victims", "is_complete"), [("os.getpid()", True), ("os.getppid(), os.getpid()", False)]
)
def test_a_childs_finding_joins_its_parents_whichever_is_killed(method, victims, is_complete, write, run):
    write(f"""
        import multiprocessing, os, torch

        def child():
            {FINDING}
            for victim in [{victims}]:
                os.kill(victim, 9)

        if __name__ == "__main__":
            {OTHER_FINDING}
            process = multiprocessing.get_context("{method}").Process(target=child)
            process.start()
            process.join()
    """)
    result = run("--on-failure", "warn", "train.py")
    assert (ops(result), result.report["complete"]) == (["log", "sqrt"], is_complete)


def test_a_child_that_outlasts_the_script_is_waited_for(write, python, tmp_path):
    write(f"""
        import atexit, multiprocessing, torch

        def child():
            exiting.wait()
            {FINDING}

        context = multiprocessing.get_context("fork")
        exiting = context.Event()
        context.Process(target=child).start()
        atexit.register(exiting.set)
    """)
    python("-m", "whynan", "run", "--json", "report.json", "train.py")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (len(report["findings"]), report["complete"]) == (1, True)
