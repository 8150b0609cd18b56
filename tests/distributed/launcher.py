"""Runs torchrun once for each folder named, with the arguments in it, and leaves the outcome there.

torchrun and its ranks are forked from this process, so that torch is imported once for them all.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed.fsdp
import torch.distributed.run
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

import whynan.cli.run
import whynan.session
import whynan.watching  # noqa: F401

AT_ONCE = 3
SECONDS = 150


def torchrun(folder):
    os.chdir(folder)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGTERM))  # it stops its ranks
    signal.alarm(SECONDS)
    options = ["--standalone", "--local-addr=127.0.0.1", "--start-method=fork", "--run-path"]
    try:
        torch.distributed.run.main([*options, *json.loads(Path("arguments").read_text())])
    except ChildFailedError as error:
        return error.get_first_failure()[1].exitcode
    return 0


if __name__ == "__main__":
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports much more of torch
    for count, folder in enumerate(map(Path, sys.argv[1:])):
        if count >= AT_ONCE:
            os.wait()
        if os.fork() == 0:
            status = "hung"
            try:
                status = torchrun(folder)
            finally:
                (folder / "status").write_text(json.dumps(status))
                os._exit(0)
    for _ in sys.argv[1:][:AT_ONCE]:
        os.wait()
