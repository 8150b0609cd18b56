"""Per-decision importance-sampled return of a sharp target policy under a broad behaviour policy."""
import torch

MEANS = 0.7 * (1.7 * torch.arange(40.0) + 0.4).sin()

def log_ratios(actions):
    target = torch.distributions.Normal(MEANS, 0.08).log_prob(actions)
    return target - torch.distributions.Normal(0.0, 0.8).log_prob(actions)

def fragile(actions, rewards):
    weights = log_ratios(actions).exp().cumprod(0)  #@ origin
    return (weights * rewards).sum()  #@ origin

def sound(actions, rewards):
    weights = log_ratios(actions).cumsum(0).clamp(max=10).exp()
    return (weights * rewards).sum()

def example():
    return (0.4 * torch.rand(40) - 0.2), torch.rand(40, requires_grad=True)

RANGES = [(-1, 1), (0, 1)]

def witness():
    return MEANS + 0.01, torch.full((40,), 0.5, requires_grad=True)
