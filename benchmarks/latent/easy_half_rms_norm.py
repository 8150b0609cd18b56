"""RMS normalisation of float16 activations."""
import torch


def fragile(hidden, gain):
    mean_square = hidden.square().mean(-1, keepdim=True)
    return hidden * (mean_square + 1e-8).rsqrt() * gain  #@ origin

def sound(hidden, gain):
    wide = hidden.float()
    mean_square = wide.square().mean(-1, keepdim=True)
    return (wide * (mean_square + 1e-6).rsqrt()).to(hidden.dtype) * gain

def example():
    return (0.5 + torch.rand(3, 8)).half().requires_grad_(), torch.linspace(0.5, 1.5, 8).half()

RANGES = [(-8, 8), None]

def witness():
    return torch.zeros(3, 8, dtype=torch.float16, requires_grad=True), torch.linspace(0.5, 1.5, 8).half()
