import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from watched_runs import under_guard, under_watch


@pytest.fixture(params=[under_guard, under_watch], ids=["guard", "watch"])
def run(request):
    return request.param


@pytest.fixture(autouse=True)
def torch_is_left_as_it_was():
    def patched():
        return torch.autograd.backward, torch.amp.GradScaler.step, torch.amp.GradScaler.scale, torch.compile

    before = patched()
    yield
    assert patched() == before
    assert not _get_current_dispatch_mode_stack()
