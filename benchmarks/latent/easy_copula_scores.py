"""Log-density of a bivariate Gaussian copula at pairs of percentile ranks."""
import torch


def _log_density(scores, rho):
    a, b = scores.unbind(-1)
    rest = 1 - rho.square()
    return (2 * rho * a * b - rho.square() * (a * a + b * b)) / (2 * rest) - 0.5 * rest.log()

def fragile(ranks, rho):
    scores = 2**0.5 * torch.erfinv(2 * ranks - 1)  #@ origin
    return _log_density(scores, rho)

def sound(ranks, rho):
    scores = 2**0.5 * torch.erfinv(2 * ranks.clamp(1e-4, 1 - 1e-4) - 1)
    return _log_density(scores, rho)

def example():
    return 0.1 + 0.8 * torch.rand(6, 2), (torch.rand(1) - 0.5).requires_grad_()

RANGES = [(0.01, 1), (-0.9, 0.9)]

def witness():
    ranks = torch.linspace(0.1, 1, 12).view(6, 2)
    return ranks, torch.tensor([0.3], requires_grad=True)
