import sys

import pytest


@pytest.fixture
def left_as_it_was():
    """Torch has no wrapper of whynan's after the test, and Accelerate remembers nothing of it."""
    from framework_runs import patched

    before = patched()
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
    assert patched() == before
