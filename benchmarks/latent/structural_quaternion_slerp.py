"""Spherical interpolation three tenths of the way between two quaternions."""
import torch


def fragile(start, end):
    start, end = torch.nn.functional.normalize(start, dim=-1), torch.nn.functional.normalize(end, dim=-1)
    angle = (start * end).sum(-1, keepdim=True).acos()  #@ origin
    return ((0.7 * angle).sin() * start + (0.3 * angle).sin() * end) / angle.sin()  #@ origin

def sound(start, end):
    start, end = torch.nn.functional.normalize(start, dim=-1), torch.nn.functional.normalize(end, dim=-1)
    angle = (start * end).sum(-1, keepdim=True).clamp(-0.9999, 0.9999).acos()
    return ((0.7 * angle).sin() * start + (0.3 * angle).sin() * end) / angle.sin()

def example():
    return (0.3 * torch.rand(3, 4) + 0.6 * torch.eye(3, 4)).requires_grad_(), 0.3 * torch.rand(3, 4) + 0.6 * torch.eye(3, 4).flip(1)

RANGES = [(-1, 1), (-1, 1)]

def witness():
    return (0.8 * torch.eye(3, 4)).requires_grad_(), 0.4 * torch.eye(3, 4)
