"""Aspect-ratio term of the complete-IoU loss, from box widths and heights."""
import torch


def fragile(sizes, targets):
    predicted = (sizes[:, 0] / sizes[:, 1]).atan()  #@ origin
    wanted = (targets[:, 0] / targets[:, 1]).atan()
    return 4 / torch.pi**2 * (predicted - wanted).square()

def sound(sizes, targets):
    predicted = (sizes[:, 0] / (sizes[:, 1] + 1e-4)).atan()
    wanted = (targets[:, 0] / targets[:, 1]).atan()
    return 4 / torch.pi**2 * (predicted - wanted).square()

def example():
    return (10 + 100 * torch.rand(5, 2)).requires_grad_(), 10 + 100 * torch.rand(5, 2)

RANGES = [(0, 640), (2, 640)]

def witness():
    sizes = torch.full((5, 2), 40.0)
    sizes[3, 1] = 0
    return sizes.requires_grad_(), torch.full((5, 2), 30.0)
