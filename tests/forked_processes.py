"""A stand-in for `subprocess.Popen([python, "-m", module, ...])` that spares each child importing torch."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import types

import pytest

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["pytest", "torch", "torch._dynamo", "whynan.repair.choose_fix"])


class ForkedPopen:
    """Runs the module as __main__ in a fork of a server that has imported torch and run nothing."""

    def __init__(self, command, *, stdin, stdout, stderr, env):
        module, *arguments = command[command.index("-m") + 1 :]
        assert (command[0], stdout) == (sys.executable, subprocess.DEVNULL)
        self._process = CONTEXT.Process(target=_run_module, args=(module, arguments, stderr.name, env))
        # The fork inherits __main__ and sys.path, which an earlier test's `whynan run` may have changed.
        with pytest.MonkeyPatch.context() as patches:
            patches.setitem(sys.modules, "__main__", types.ModuleType("__main__"))
            patches.syspath_prepend(os.path.dirname(__file__))
            self._process.start()
        self.kill = self._process.kill

    @property
    def returncode(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("fork", timeout)


def _run_module(module, arguments, errors, environment):
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(os.open(errors, os.O_WRONLY), 2)
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)
