"""Total outflow from tanks by Torricelli's law; only the gradient fails."""
import torch

GRAVITY = 9.81

def fragile(level, valve):
    speed = (2 * GRAVITY * level).sqrt()  #@ origin
    return (0.61 * valve * speed).cumsum(-1)

def sound(level, valve):
    speed = (2 * GRAVITY) ** 0.5 * level * (level + 1e-6).rsqrt()
    return (0.61 * valve * speed).cumsum(-1)

def example():
    return (1 + torch.rand(2, 5)).requires_grad_(), (0.2 + 0.6 * torch.rand(5)).requires_grad_()

RANGES = [(0, 6), (0.05, 1)]

def witness():
    return torch.linspace(0, 3, 10).view(2, 5).requires_grad_(), torch.full((5,), 0.5, requires_grad=True)
