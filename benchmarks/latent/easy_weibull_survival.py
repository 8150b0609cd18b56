"""Weibull negative log-likelihood of right-censored survival times."""
import torch


def fragile(log_scale, shape, time, observed):
    log_ratio = time.log() - log_scale  #@ origin
    log_hazard = shape.log() - log_scale + (shape - 1) * log_ratio
    return ((shape * log_ratio).exp() - observed * log_hazard).mean()

def sound(log_scale, shape, time, observed):
    log_ratio = time.clamp(min=1e-3).log() - log_scale
    log_hazard = shape.log() - log_scale + (shape - 1) * log_ratio
    return ((shape * log_ratio).exp() - observed * log_hazard).mean()

def example():
    return torch.rand(8, requires_grad=True), (1 + torch.rand(8)).requires_grad_(), 1 + 9 * torch.rand(8), torch.rand(8) < 0.7

RANGES = [(-2, 4), (0.5, 4), (0, 100), (0, 1)]

def witness():
    return torch.ones(8, requires_grad=True), torch.full((8,), 1.5, requires_grad=True), torch.arange(8.0), torch.ones(8, dtype=torch.bool)
