"""A simulated accelerator, "sim": a real PrivateUse1 device whose memory and kernels are the CPU's.

Importing this registers the device for the rest of the process, and must come before any backward pass.
docs/devices.md says what it imitates and what it does not.
"""

import contextlib
import os

from simulator import backend, kernels

SWITCHES = {
    "asserts": "A failed check of values, as in multinomial, fails every later call, as on CUDA.",
    "dead": "Such a check has failed.",
    "own_rng": "The device has its own generator. Without this, random numbers equal those of a CPU run.",
    "dirty": "Fresh device memory and pinned memory hold NaN.",
    "capturing": "A sync raises, as during the capture of a CUDA graph.",
    "no_float64": "A float64 tensor raises TypeError, as on MPS.",
    "max_drops_nan": "The inf-norm ignores NaN, as it may on MPS.",
    "lacks": "With an op's name, as in lacks:take, that op raises NotImplementedError.",
}
LIKE_CUDA = ("asserts",)
LIKE_MPS = ("no_float64", "lacks:take", "max_drops_nan")


def switch(name, on=True):
    if name.partition(":")[0] not in SWITCHES:
        raise ValueError(f"the simulator has no switch {name!r}")
    backend.library.set_switch(name.encode(), on)


@contextlib.contextmanager
def switched(*names):
    """Turn switches on for the length of a block, and revive the device afterwards."""
    try:
        for name in names:
            switch(name)
        yield
    finally:
        for name in (*names, "dead"):
            switch(name, False)


def counts():
    """Return the syncs and launches since the last call: "sync", "launch", and such as "launch:add"."""
    lines = backend.library.take_counts().decode().splitlines()
    return {name: int(number) for name, number in map(str.split, lines)}


backend.register()
kernels.register()
for _name in filter(None, os.environ.get("SIMULATE", "").split(",")):
    switch(_name)
