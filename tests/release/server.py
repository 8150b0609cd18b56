"""A stand-in for `python` that imports torch once, then forks for each script or module to run."""

import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

MAX_SECONDS = 300
STREAMS = ("stdin", "stdout", "stderr")


class Server:
    """The client's side: it starts this file as a process and sends it one request per line."""

    def __init__(self):
        environment = {key: value for key, value in os.environ.items() if "COLOR" not in key}
        environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # other plugins take seconds to load
        self._process = subprocess.Popen(
            [sys.executable, __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
        )

    def run(self, folder, *arguments, stdin=""):
        """Return the result of `python SCRIPT ARGS` or `python -m MODULE ARGS` in `folder`."""
        arguments = [str(argument) for argument in arguments]
        with tempfile.TemporaryDirectory() as streams:
            Path(streams, "stdin").write_text(stdin)
            print(json.dumps([str(folder), arguments, streams]), file=self._process.stdin, flush=True)
            status = int(self._process.stdout.readline())
            stdout, stderr = (Path(streams, name).read_text(encoding="utf-8") for name in STREAMS[1:])
        return subprocess.CompletedProcess(arguments, status, stdout, stderr)

    def close(self):
        self._process.kill()  # Its input has no end while a fork of this process lives.
        self._process.communicate()


def run_as_python(folder, arguments):
    """Run a script or a module as `__main__`, and return its exit status."""
    os.chdir(folder)
    sys.path[0] = folder
    sys.path.append(os.path.join(folder, "site-packages"))  # where a test can "install" a library
    try:
        if arguments[0] == "-m":
            sys.argv[:] = arguments[1:]
            runpy.run_module(arguments[1], run_name="__main__")
        else:
            sys.argv[:] = arguments
            runpy.run_path(os.path.abspath(arguments[0]), run_name="__main__")
    except SystemExit as ending:
        if not isinstance(ending.code, str):
            return ending.code or 0
        print(ending.code, file=sys.stderr)
        return 1
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def serve(folder, arguments, streams):
    """Carry out one request in this fork, and end the fork with its status."""
    status = 99
    try:
        for descriptor, name in enumerate(STREAMS):
            os.dup2(os.open(Path(streams, name), os.O_RDWR | os.O_CREAT), descriptor)
        signal.alarm(MAX_SECONDS)
        status = run_as_python(folder, arguments)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)


if __name__ == "__main__":
    import gc

    import torch

    import whynan

    torch.set_num_threads(1)
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports much more of torch
    with whynan.trace():  # and the first trace most of whynan
        pass
    gc.freeze()  # or each fork's collector would copy all these pages
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            serve(*json.loads(line))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
