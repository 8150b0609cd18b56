"""Runs each script named on stdin in its own folder and process, and prints its exit status.

The processes are forked from this one, so that torch is imported once for them all.
"""

import os
import runpy
import signal
import sys
import traceback
from pathlib import Path

import torch

SECONDS = 120
namespaces = []
"""A script's objects are never freed, since torch can deadlock when it frees a DDP model on gloo."""


def run(script):
    os.chdir(script.parent)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = os.open(script.parent.parent / "output", os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    signal.alarm(SECONDS)
    sys.argv, sys.path[0] = [script.name], str(script.parent)
    try:
        namespaces.append(runpy.run_path(str(script), run_name="__main__"))
    except SystemExit as stop:
        return 1 if stop.code else 0
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports much more of torch
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            status = run(Path(line.rstrip("\n")))
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
