"""Elbow angle of a two-link arm; far targets are clamped, but not those too near the shoulder."""
import torch

SHOULDER = torch.tensor([0.13, -0.21, 0.37], dtype=torch.float64)
UPPER, FORE = 0.425, 0.412

def _cosine(target, tool_offset):
    wrist = target - tool_offset
    return ((wrist - SHOULDER).square().sum(-1) - UPPER**2 - FORE**2) / (2 * UPPER * FORE)

def fragile(target, tool_offset):
    return _cosine(target, tool_offset).clamp(max=1 - 1e-9).acos()  #@ origin

def sound(target, tool_offset):
    return _cosine(target, tool_offset).clamp(-1 + 1e-9, 1 - 1e-9).acos()

def example():
    target = 0.3 + 0.2 * torch.rand(3, 3, dtype=torch.float64)
    return target.requires_grad_(), 0.05 * torch.rand(3, dtype=torch.float64)

RANGES = [(-1, 1), (-0.1, 0.1)]

def witness():
    target = torch.tensor([[0.4, 0.3, 0.5], [0.153, -0.188, 0.391], [0.5, 0.4, 0.3]], dtype=torch.float64)
    return target.requires_grad_(), torch.full((3,), 0.02, dtype=torch.float64)
