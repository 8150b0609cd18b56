"""Wheel speed from the time between two encoder pulses, kept in a 16-bit timer register."""
import torch

TICK = 1e-6

def fragile(radius, start, stop):
    elapsed = (stop - start) & 0xFFFF
    return radius * (torch.pi / 24) / (elapsed * TICK)  #@ origin

def sound(radius, start, stop):
    return radius * (torch.pi / 24) / ((stop - start) * TICK)

def example():
    start = torch.randint(0, 5000, (2,), dtype=torch.int32)
    stop = torch.randint(10000, 40000, (2,), dtype=torch.int32)
    return (0.3 + 0.05 * torch.rand(2)).requires_grad_(), start, stop

RANGES = [(0.2, 0.5), (0, 5000), (6000, 100000)]

def witness():
    start, stop = torch.tensor([[1200, 3111], [25000, 68647]], dtype=torch.int32)
    return torch.full((2,), 0.3, requires_grad=True), start, stop
