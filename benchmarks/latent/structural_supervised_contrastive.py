"""Supervised contrastive loss; a -inf diagonal keeps each sample out of its own softmax."""
import torch


def fragile(embeddings, labels):
    unit = torch.nn.functional.normalize(embeddings, dim=-1)
    itself = torch.eye(len(labels), dtype=torch.bool)
    log_probs = (unit @ unit.T / 0.1).masked_fill(itself, float("-inf")).log_softmax(-1)
    positives = (labels[:, None] == labels) & ~itself
    pulled = log_probs.masked_fill(~positives, 0).sum(-1)
    return -(pulled / positives.sum(-1)).mean()  #@ origin

def sound(embeddings, labels):
    unit = torch.nn.functional.normalize(embeddings, dim=-1)
    itself = torch.eye(len(labels), dtype=torch.bool)
    log_probs = (unit @ unit.T / 0.1).masked_fill(itself, float("-inf")).log_softmax(-1)
    positives = (labels[:, None] == labels) & ~itself
    pulled = log_probs.masked_fill(~positives, 0).sum(-1)
    return -(pulled / positives.sum(-1).clamp(min=1)).mean()

def example():
    return (torch.rand(40, 4) - 0.5).requires_grad_(), torch.arange(40) % 3

RANGES = [(-1, 1), (0, 2)]

def witness():
    labels = torch.arange(40) % 2
    labels[17] = 2
    return torch.linspace(-1, 1, 160).view(40, 4).requires_grad_(), labels
