"""Velocity command for a drone, with a barrier term that a Python `if` turns on close to the dock."""
import torch

DOCK = torch.tensor([1.37, -0.82, 0.59])

def fragile(position):
    offset = position - DOCK
    command = -0.8 * offset.tanh()
    if offset.norm() < 0.04:
        command = command - 0.05 * (offset / 0.03).atanh()  #@ origin
    return command

def sound(position):
    offset = position - DOCK
    command = -0.8 * offset.tanh()
    if offset.norm() < 0.04:
        command = command - 0.05 * (offset / 0.03).clamp(-0.999, 0.999).atanh()
    return command

def example():
    return ((torch.rand(3) - 0.5).requires_grad_(),)

RANGES = [(-2, 2)]

def witness():
    return (torch.tensor([1.405, -0.815, 0.585], requires_grad=True),)
