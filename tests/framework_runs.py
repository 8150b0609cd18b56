"""Samples for the tests of the frameworks. A negative `shift` makes the log in `watched_runs.Net` fail."""

import torch

ORIGIN = "return self.body(x).squeeze(1) + torch.log(shift)"


def rows(count, bad=(), corrupt=()):
    generator = torch.Generator().manual_seed(1)
    made = [{"x": torch.randn(4, generator=generator), "shift": torch.tensor(1.0)} for _ in range(count)]
    for index in bad:
        made[index]["shift"] = torch.tensor(-1.0)
    for index in corrupt:
        made[index]["x"][1] = torch.nan
    return made


def patched():
    """What whynan wraps while it watches."""
    loading = torch.utils.data.dataloader
    return (
        torch.autograd.backward,
        torch.amp.GradScaler.step,
        torch.optim.Optimizer.__init__,
        loading.DataLoader.__iter__,
        loading._BaseDataLoaderIter.__next__,
        torch.utils._python_dispatch._get_current_dispatch_mode_stack(),
    )
