"""The report is rewritten at intervals and on SIGTERM, and the program cannot tell."""

import json
import signal
import textwrap

import pytest

TRAINED = """
import asyncio, ctypes, json, multiprocessing, os, signal, subprocess, sys, threading, time, torch
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters())
def train(steps):
    for x in torch.utils.data.DataLoader(torch.ones(steps, 1)):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()
def terminate():
    os.kill(os.getpid(), signal.SIGTERM)
def terminate_soon():
    subprocess.Popen(["sh", "-c", f"sleep 0.3; kill {os.getpid()}"])
def saved_steps():
    return (json.load(open("report.json"))["history"] or {}).get("steps")
"""
TERMINATED = -signal.SIGTERM


@pytest.fixture
def script(write):
    return lambda rest: write(TRAINED + textwrap.dedent(rest))


def steps(result):
    return result.report["history"]["steps"]


@pytest.mark.parametrize("options", ["", "--watch"])
def test_a_terminated_run_leaves_its_history_and_goes_no_further(options, script, run, tmp_path):
    script("train(7)\ntry:\n    terminate()\nfinally:\n    os.write(1, b'went on')")
    result = run(*options.split(), "--html", "page.html", "train.py")
    assert (result.returncode, result.stdout, result.stderr) == (TERMINATED, "", "")
    assert (steps(result), result.report["complete"]) == (7, False)
    assert "<svg" in (tmp_path / "page.html").read_text()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["page.html", "train.py"]


def test_so_does_one_that_is_stuck_in_a_c_call(script, run):
    script("""
        train(7)
        terminate_soon()
        libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
        libc.pthread_mutex_init(mutex, None), libc.pthread_mutex_lock(mutex), libc.pthread_mutex_lock(mutex)
    """)
    result = run("train.py")
    assert (result.returncode, steps(result)) == (TERMINATED, 7)


def test_one_that_is_stuck_with_the_gil_is_killed(script, run):
    script("terminate_soon()\nsum(range(10**14))")
    assert run("train.py").returncode == -signal.SIGKILL


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("os._exit(5)", 5),
        ("signal.signal(number, previous), signal.raise_signal(number), os._exit(5)", TERMINATED),
        ("previous(number, frame) if callable(previous) else os._exit(6)", 6),
    ],
)
def test_it_is_written_before_the_programs_own_handler_runs(body, status, script, run):
    script(f"""
        def handler(number, frame):
            assert sys._getframe().f_back is frame
            {body}
        previous = signal.signal(signal.SIGTERM, handler)
        train(7)
        terminate()
    """)
    result = run("train.py")
    assert (result.returncode, steps(result)) == (status, 7)


def test_a_handler_from_before_torch_is_imported_lets_the_run_go_on(write, python, tmp_path):
    handler = "from signal import *\nsignal(SIGTERM, lambda *_: print(saved_steps()))"
    write(f"{handler}{TRAINED}train(3), terminate(), train(2), terminate(), train(1)")
    result = python("-m", "whynan", "run", "--json", "report.json", "train.py")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (result.returncode, result.stdout, result.stderr) == (0, "3\n5\n", "")
    assert (report["history"]["steps"], report["complete"]) == (6, True)


def test_the_program_sees_only_what_it_has_set(script, run):
    script("""
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL and signal.set_wakeup_fd(-1) == -1
        assert signal.signal(signal.SIGTERM, print) is signal.SIG_DFL
        assert signal.getsignal(signal.SIGTERM) is print is signal.signal(signal.SIGTERM, signal.SIG_IGN)
        assert subprocess.run("kill $$", shell=True).returncode == 0
        terminate()
        assert threading.enumerate() == [threading.main_thread()]
        try:
            os.wait()
        except ChildProcessError:
            print("no child")
    """)
    result = run("train.py")
    assert (result.returncode, result.stdout) == (0, "no child\n"), result.stderr


def test_a_signal_that_the_program_blocks_waits_for_it(script, run):
    script("""
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        terminate()
        time.sleep(0.1)
        print(signal.sigwait([signal.SIGTERM]).name)
    """)
    assert run("train.py").stdout == "SIGTERM\n"


def test_asyncio_gets_its_signal_and_gives_it_back(script, run):
    script("""
        async def main():
            heard = asyncio.Event()
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, heard.set)
            train(3), terminate()
            await heard.wait()
            print(saved_steps(), flush=True)
        asyncio.run(main())
        train(4), terminate()
    """)
    result = run("train.py")
    assert (result.returncode, result.stdout, result.stderr, steps(result)) == (TERMINATED, "3\n", "", 7)


def test_the_programs_own_wakeup_descriptor_does_not_delay_its_death(script, run):
    script("""
        async def main():
            asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, print)
            terminate_soon()
            sum(range(10**14))
        asyncio.run(main())
    """)
    assert run("train.py").returncode == TERMINATED


def test_a_forked_child_dies_alone_and_writes_nothing(script, run):
    script("""
        train(3)
        for _ in range(20):
            if (child := os.fork()) == 0:
                sum(range(10**14))
            os.kill(child, signal.SIGTERM)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
        list(torch.utils.data.DataLoader(range(4), num_workers=1))
        print(saved_steps(), flush=True)
        train(4), terminate()
    """)
    result = run("train.py")
    assert (result.returncode, result.stdout, steps(result)) == (TERMINATED, "None\n", 7)


def test_a_terminated_child_adds_its_history_to_its_parents_finding(script, run):
    script("""
        torch.zeros(1, requires_grad=True).sqrt().backward()
        child = multiprocessing.get_context("fork").Process(target=lambda: (train(7), terminate()))
        child.start(), child.join()
        print(child.exitcode, saved_steps())
    """)
    result = run("--on-failure", "warn", "train.py")
    assert (result.stdout, len(result.findings), steps(result)) == ("-15 7\n", 1, 7)


@pytest.mark.parametrize(("rank", "saved"), [("0", "3"), ("1", "None")])
def test_of_several_ranks_only_the_first_writes_its_history(rank, saved, script, run, write):
    write('{"history": null, "findings": []}', "report.json")
    script("signal.signal(signal.SIGTERM, lambda *_: print(saved_steps()))\ntrain(3), terminate()")
    assert run("train.py", WORLD_SIZE="2", RANK=rank).stdout.strip() == saved


def test_it_is_rewritten_during_training_and_during_a_hang(script, python):
    script("""
        torch.manual_seed(0)
        model.reset_parameters()
        train(300)
        while "--json" in sys.orig_argv and saved_steps() != 300:
            time.sleep(0.01)
        print(model.weight.item(), torch.rand(1).item())
    """)
    often = "from whynan import cli; from whynan.runner import saver; saver.PERIOD = 0.02; cli.main()"
    result = python("-c", often, "run", "--watch", "--json", "report.json", "train.py")
    assert (result.stdout, result.stderr) == (python("train.py").stdout, "")


def test_without_a_report_file_nothing_is_installed(write, python):
    write("import _signal, sys\nprint(_signal.signal, _signal.set_wakeup_fd(-1), len(sys._current_frames()))")
    assert python("-m", "whynan", "run", "train.py").stdout == python("train.py").stdout


def test_what_a_child_left_unchecked_is_in_the_report(write, run):
    write("""
        import gc, multiprocessing, torch
        from whynan.session.session import Session

        def child():
            for each in gc.get_objects():
                if type(each) is Session:
                    each.unchecked["part"] = "A part was not checked."

        for _ in range(2):
            process = multiprocessing.get_context("fork").Process(target=child)
            process.start(), process.join()
    """)
    assert run("train.py").report["unchecked"].count("A part was not checked.") == 1
