"""Bias correction of a moving average whose decay is cast to the bfloat16 of the weights."""
import torch


def fragile(average, decay, step):
    correction = 1 - decay.to(average.dtype).pow(step)
    return average / correction[:, None]  #@ origin

def sound(average, decay, step):
    correction = 1 - decay.pow(step)
    return (average / correction[:, None]).to(average.dtype)

def example():
    average = (torch.rand(2, 6) - 0.5).bfloat16().requires_grad_()
    return average, 0.85 + 0.1 * torch.rand(2), torch.randint(1, 50, (2,))

RANGES = [(-2, 2), (0.5, 0.999), (1, 1000)]

def witness():
    average = torch.full((2, 6), 0.25, dtype=torch.bfloat16, requires_grad=True)
    return average, torch.tensor([0.9, 0.999]), torch.tensor([10, 10])
