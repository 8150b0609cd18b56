"""Level monthly payment that repays a loan, in float64."""
import torch


def fragile(principal, annual_rate, months):
    rate = annual_rate / 12
    return principal * rate / (1 - (1 + rate).pow(-months))  #@ origin

def sound(principal, annual_rate, months):
    schedule = torch.arange(1, 61)
    discounts = (1 + annual_rate[:, None] / 12).pow(-schedule)
    return principal / (discounts * (schedule <= months[:, None])).sum(-1)

def example():
    principal = 1000 + 9000 * torch.rand(5, dtype=torch.float64)
    annual_rate = 0.02 + 0.05 * torch.rand(5, dtype=torch.float64)
    return principal, annual_rate.requires_grad_(), torch.randint(12, 49, (5,))

RANGES = [(500, 50000), (0, 0.25), (6, 60)]

def witness():
    annual_rate = torch.tensor([0.03, 0.05, 0.0, 0.04, 0.1], dtype=torch.float64)
    return torch.full((5,), 2000.0, dtype=torch.float64), annual_rate.requires_grad_(), torch.full((5,), 24)
