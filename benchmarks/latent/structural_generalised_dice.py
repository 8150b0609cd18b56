"""Dice loss that weights each class by its inverse squared volume."""
import torch


def fragile(logits, labels):
    probabilities = logits.softmax(-1)
    truth = torch.nn.functional.one_hot(labels, 3).float()
    weights = 1 / truth.sum(0).square()  #@ origin
    overlap = (weights * (probabilities * truth).sum(0)).sum()
    return 1 - 2 * overlap / (weights * (probabilities + truth).sum(0)).sum()

def sound(logits, labels):
    probabilities = logits.softmax(-1)
    truth = torch.nn.functional.one_hot(labels, 3).float()
    weights = 1 / truth.sum(0).square()
    weights = weights.masked_fill(weights.isinf(), 0)
    overlap = (weights * (probabilities * truth).sum(0)).sum()
    return 1 - 2 * overlap / (weights * (probabilities + truth).sum(0)).sum()

def example():
    return torch.rand(48, 3, requires_grad=True), torch.arange(48) % 3

RANGES = [(-8, 8), (0, 2)]

def witness():
    return torch.zeros(48, 3, requires_grad=True), torch.arange(48) % 2
