"""Treatment effect, averaged over sites; empty sites and empty arms are handled, a one-arm site is not."""
import torch


def _arms(outcome, site, treated):
    cell = 2 * site + treated.long()
    totals = torch.zeros(6).index_add(0, cell, outcome).view(3, 2)
    return totals, torch.bincount(cell, minlength=6).view(3, 2)

def fragile(outcome, site, treated):
    totals, counts = _arms(outcome, site, treated)
    if (counts.sum(0) == 0).any():
        return 0 * outcome.sum()
    enrolled = counts.sum(1) > 0
    means = totals[enrolled] / counts[enrolled]  #@ origin
    return (means[:, 1] - means[:, 0]).mean()

def sound(outcome, site, treated):
    totals, counts = _arms(outcome, site, treated)
    comparable = (counts > 0).all(1)
    means = totals / counts.clamp(min=1)
    return ((means[:, 1] - means[:, 0]) * comparable).sum() / comparable.sum().clamp(min=1)

def example():
    return torch.rand(72, requires_grad=True), torch.arange(72) % 3, torch.arange(72) % 2 == 0

RANGES = [(-5, 5), (0, 2), (0, 1)]

def witness():
    site = torch.arange(72) % 3
    return torch.linspace(-1, 1, 72).requires_grad_(), site, (torch.arange(72) % 2 == 0) & (site != 1)
