"""Encodes a renderer's linear colours as sRGB, choosing the segment with torch.where."""
import torch


def fragile(linear):
    curved = 1.055 * linear.pow(1 / 2.4) - 0.055  #@ origin
    return torch.where(linear <= 0.0031308, 12.92 * linear, curved)

def sound(linear):
    curved = 1.055 * linear.clamp(min=0.0031308).pow(1 / 2.4) - 0.055
    return torch.where(linear <= 0.0031308, 12.92 * linear, curved)

def example():
    return ((0.05 + 0.9 * torch.rand(3, 4, 4, dtype=torch.float64)).requires_grad_(),)

RANGES = [(0, 1)]

def witness():
    linear = torch.full((3, 4, 4), 0.5, dtype=torch.float64)
    linear[2, 1, 1] = 0
    return (linear.requires_grad_(),)
