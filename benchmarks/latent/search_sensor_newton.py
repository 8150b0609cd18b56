"""Unrolled Newton steps that invert a sensor's response; a step from a flat spot overflows exp."""
import torch


def _response(x):
    return x - 1.3 * (x - 0.9).tanh() + 0.01 * (0.05 * x).exp()  #@ origin

def _slope(x):
    return 1 - 1.3 * (1 - (x - 0.9).tanh().square()) + 0.0005 * (0.05 * x).exp()  #@ origin

def fragile(guess, reading):
    for _ in range(2):
        guess = guess - (_response(guess) - reading) / _slope(guess)  #@ origin
    return guess

def sound(guess, reading):
    for _ in range(2):
        guess = guess - ((_response(guess) - reading) / _slope(guess).clamp(min=0.1)).clamp(-5, 5)
    return guess

def example():
    return 6 + 2 * torch.rand(1), (5 + torch.rand(1)).requires_grad_()

RANGES = [(-20, 20), (2, 8)]

def witness():
    return torch.tensor([1.4232]), torch.tensor([5.0], requires_grad=True)
