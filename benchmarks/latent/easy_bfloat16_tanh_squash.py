"""Log-determinant of the tanh that squashes a bfloat16 policy's actions."""
import torch


def fragile(raw):
    return (1 - raw.tanh().square()).log().sum(-1)  #@ origin

def sound(raw):
    return (2 * (0.693147 - raw - torch.nn.functional.softplus(-2 * raw))).sum(-1)

def example():
    return ((2 * torch.rand(4, 3) - 1).bfloat16().requires_grad_(),)

RANGES = [(-4, 4)]

def witness():
    return (torch.full((4, 3), 4.0, dtype=torch.bfloat16, requires_grad=True),)
