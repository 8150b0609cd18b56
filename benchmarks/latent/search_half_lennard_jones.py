"""Lennard-Jones energy, in float16, of a solvent atom among three fixed atoms (nanometres)."""
import torch

SITES = torch.tensor([[2.31, -4.17, 1.43], [-3.59, 1.87, 5.23], [4.73, 3.11, -2.69]], dtype=torch.float16)

def fragile(position):
    distance = (position - SITES).norm(dim=-1)
    sixth = (0.11 / distance).pow(6)  #@ origin
    return (0.26 * (sixth.square() - sixth)).sum()  #@ origin

def sound(position):
    distance = (position - SITES).norm(dim=-1).clamp(min=0.09)
    sixth = (0.11 / distance).pow(6)
    return (0.26 * (sixth.square() - sixth)).sum()

def example():
    return ((2 * torch.rand(3) - 1).half().requires_grad_(),)

RANGES = [(-8, 8)]

def witness():
    return (torch.tensor([2.33, -4.16, 1.41], dtype=torch.float16, requires_grad=True),)
