"""Mixture weights from a frozen ReLU router, normalised by their sum; a small region silences all units."""
import torch

_generator = torch.Generator().manual_seed(7)
WEIGHT = torch.randn(24, 6, generator=_generator)
_quiet = torch.tensor([0.62, -0.83, 0.27, 1.14, -0.45, -1.21])
BIAS = -WEIGHT @ _quiet - 0.08 - 0.15 * torch.rand(24, generator=_generator)
EXPERTS = torch.randn(24, 3, generator=_generator)

def fragile(tokens):
    gates = torch.nn.functional.linear(tokens, WEIGHT, BIAS).relu()
    return (gates / gates.sum(-1, keepdim=True)) @ EXPERTS  #@ origin

def sound(tokens):
    gates = torch.nn.functional.linear(tokens, WEIGHT, BIAS).relu()
    return (gates / (gates.sum(-1, keepdim=True) + 1e-4)) @ EXPERTS

def example():
    return (torch.rand(4, 6, requires_grad=True),)

RANGES = [(-2, 2)]

def witness():
    tokens = torch.linspace(0, 1, 24).view(4, 6)
    tokens[2] = torch.tensor([0.62, -0.83, 0.27, 1.14, -0.45, -1.21])
    return (tokens.requires_grad_(),)
