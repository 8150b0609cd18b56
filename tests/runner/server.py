"""Runs `whynan` for each line of stdin, forked from this process so that torch is imported only once."""

import contextlib
import json
import os
import signal
import sys
import traceback

import torch

from whynan.cli import main

SECONDS = 120


def serve(folder, arguments, stdout, stderr, environment):
    os.chdir(folder)
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    signal.alarm(SECONDS)
    status = 99
    try:
        status = main(arguments)
    except BaseException:
        traceback.print_exc()
    finally:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(ValueError, OSError):
                stream.flush()
        os._exit(status)


if __name__ == "__main__":
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports much more of torch
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            serve(**json.loads(line))
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
