"""Tests for an accelerator, which run in a process of their own: TEST_DEVICE=sim pytest tests/devices."""

import os

import pytest

DEVICE = os.environ.get("TEST_DEVICE")
collect_ignore_glob = [] if DEVICE else ["test_*.py"]
if DEVICE == "sim":
    import simulator


@pytest.fixture
def device():
    """The device under test. The simulator behaves as CUDA does, and its fresh memory holds NaN."""
    if DEVICE != "sim":
        yield DEVICE
        return
    with simulator.switched(*simulator.LIKE_CUDA, "dirty", "own_rng"):
        yield DEVICE


@pytest.fixture
def simulated(device):
    """The simulator, for what a real device would not survive or cannot be asked."""
    if device != "sim":
        pytest.skip("needs the simulator")
    return simulator
