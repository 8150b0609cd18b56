"""Four-bit fake quantisation of each weight row between its minimum and maximum."""
import torch


def fragile(weights):
    low, high = weights.amin(1, keepdim=True), weights.amax(1, keepdim=True)
    step = (high - low) / 15
    levels = (weights - low) / step  #@ origin
    return (levels + (levels.round() - levels).detach()) * step + low

def sound(weights):
    low, high = weights.amin(1, keepdim=True), weights.amax(1, keepdim=True)
    step = ((high - low) / 15).clamp(min=1e-6)
    levels = (weights - low) / step
    return (levels + (levels.round() - levels).detach()) * step + low

def example():
    return ((torch.rand(4, 16) - 0.5).bfloat16().requires_grad_(),)

RANGES = [(-1, 1)]

def witness():
    weights = torch.linspace(-1, 1, 64).view(4, 16).bfloat16()
    weights[2] = 0.375
    return (weights.requires_grad_(),)
