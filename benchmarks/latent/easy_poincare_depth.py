"""Hyperbolic distance of Poincare-ball embeddings from the centre."""
import torch


def fragile(points):
    return 2 * torch.linalg.vector_norm(points, dim=-1).atanh()  #@ origin

def sound(points):
    return 2 * torch.linalg.vector_norm(points, dim=-1).clamp(max=1 - 1e-5).atanh()

def example():
    return ((0.6 * torch.rand(3, 4) - 0.3).requires_grad_(),)

RANGES = [(-0.5, 0.5)]

def witness():
    return (torch.full((3, 4), 0.5, requires_grad=True),)
