"""Greenwood variance of a weighted Kaplan-Meier curve; fails if the last subject left has the event."""
import torch


def _table(weight, time, event):
    order = time.argsort(descending=True, stable=True)
    return weight[order].cumsum(0), (weight * event)[order]

def fragile(weight, time, event):
    at_risk, deaths = _table(weight, time, event)
    return (deaths / (at_risk * (at_risk - deaths))).flip(0).cumsum(0)  #@ origin

def sound(weight, time, event):
    at_risk, deaths = _table(weight, time, event)
    return (deaths / (at_risk * (at_risk - deaths).clamp(min=0.25))).flip(0).cumsum(0)

def example():
    time = 1 + 50 * torch.rand(10)
    return (0.75 + 0.5 * torch.rand(10)).requires_grad_(), time, time < time.median()

RANGES = [(0.5, 2), (1, 60), (0, 1)]

def witness():
    time = torch.tensor([5.0, 12, 8, 47, 30, 22, 3, 18, 41, 9])
    return torch.ones(10, requires_grad=True), time, torch.arange(10) % 3 == 0
