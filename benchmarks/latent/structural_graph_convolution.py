"""Graph convolution with symmetric degree normalisation, over a list of directed edges."""
import torch


def fragile(features, edges):
    source, target = edges
    degree = torch.zeros(len(features)).index_add(0, target, torch.ones(len(target)))
    scale = degree.pow(-0.5)  #@ origin
    messages = features[source] * (scale[source] * scale[target])[:, None]
    return torch.zeros_like(features).index_add(0, target, messages)

def sound(features, edges):
    source, target = edges
    degree = torch.zeros(len(features)).index_add(0, target, torch.ones(len(target)))
    scale = degree.clamp(min=1).pow(-0.5)
    messages = features[source] * (scale[source] * scale[target])[:, None]
    return torch.zeros_like(features).index_add(0, target, messages)

def example():
    edges = torch.stack([torch.randint(5, (64,)), torch.arange(64) % 5])
    return torch.rand(5, 3, requires_grad=True), edges

RANGES = [(-2, 2), (0, 4)]

def witness():
    edges = torch.stack([torch.arange(64) % 5, torch.arange(64) % 4])
    return torch.ones(5, 3, requires_grad=True), edges
