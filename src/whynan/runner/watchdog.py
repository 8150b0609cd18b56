"""A process that sees to it that SIGTERM ends the program, even one that is stuck with the GIL held.

It is run as a script, with the program's process id and a number of seconds, and with every signal blocked.
Python writes the number of each signal that the program gets to its stdin. It passes a SIGTERM on to its
stdout, where the saver listens. If the program is still there after those seconds, it kills it.
"""

import os
import select
import signal
import sys
import time


def watch(program: int, seconds: float) -> None:
    deadline = None
    while select.select([0], [], [], deadline and max(deadline - time.monotonic(), 0))[0]:
        if not (numbers := os.read(0, 4096)):  # The program has ended, or needs no more watching.
            return
        if signal.SIGTERM in numbers and deadline is None:
            deadline = time.monotonic() + seconds
            os.write(1, bytes([signal.SIGTERM]))
    os.kill(program, signal.SIGKILL)


if __name__ == "__main__":
    if os.fork() == 0:  # As an orphan, it is not among the children that the program may list or wait for.
        watch(int(sys.argv[1]), float(sys.argv[2]))
    os._exit(0)
