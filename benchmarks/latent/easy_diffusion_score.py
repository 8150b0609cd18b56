"""Score of a variance-preserving diffusion, from the network's noise prediction."""
import torch


def fragile(noise, times):
    log_alpha = -0.25 * times.square() * 19.9 - 0.05 * times
    sigma = (1 - (2 * log_alpha).exp()).sqrt()  #@ origin
    return -noise / sigma[:, None]  #@ origin

def sound(noise, times):
    times = times.clamp(min=1e-5)
    log_alpha = -0.25 * times.square() * 19.9 - 0.05 * times
    return -noise / (-(2 * log_alpha).expm1()).sqrt()[:, None]

def example():
    return (2 * torch.rand(4, 6) - 1).requires_grad_(), 0.1 + 0.8 * torch.rand(4)

RANGES = [(-4, 4), (0, 1)]

def witness():
    return torch.ones(4, 6, requires_grad=True), torch.tensor([0.5, 0.0, 0.3, 0.9])
