"""Attention pooling over the tokens that are not padding."""
import torch


def fragile(scores, tokens, keep):
    scores = scores.masked_fill(~keep, float("-inf"))
    weights = scores.softmax(-1)  #@ origin
    return (weights[..., None] * tokens).sum(1)

def sound(scores, tokens, keep):
    occupied = keep.any(-1, keepdim=True)
    scores = scores.masked_fill(~keep & occupied, float("-inf"))
    weights = scores.softmax(-1) * occupied
    return (weights[..., None] * tokens).sum(1)

def example():
    keep = torch.arange(24) < torch.tensor([[24], [15], [9]])
    return torch.rand(3, 24, requires_grad=True), torch.rand(3, 24, 2, requires_grad=True), keep

RANGES = [(-10, 10), (-3, 3), (0, 1)]

def witness():
    keep = torch.arange(24) < torch.tensor([[24], [0], [9]])
    return torch.ones(3, 24, requires_grad=True), torch.ones(3, 24, 2, requires_grad=True), keep
