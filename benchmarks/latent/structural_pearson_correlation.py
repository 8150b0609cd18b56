"""Correlation between each user's predicted and given ratings."""
import torch


def fragile(predicted, given):
    predicted = predicted - predicted.mean(-1, keepdim=True)
    given = given - given.mean(-1, keepdim=True)
    spread = (predicted.square().sum(-1) * given.square().sum(-1)).sqrt()  #@ origin
    return (predicted * given).sum(-1) / spread  #@ origin

def sound(predicted, given):
    predicted = predicted - predicted.mean(-1, keepdim=True)
    given = given - given.mean(-1, keepdim=True)
    spread = (predicted.square().sum(-1) * given.square().sum(-1) + 1e-8).sqrt()
    return (predicted * given).sum(-1) / spread

def example():
    return (1 + 4 * torch.rand(4, 16)).requires_grad_(), 1 + 4 * torch.rand(4, 16)

RANGES = [(1, 5), (1, 5)]

def witness():
    given = torch.linspace(5, 1, 64).view(4, 16)
    given[1] = 3
    return torch.linspace(1, 5, 64).view(4, 16).requires_grad_(), given
