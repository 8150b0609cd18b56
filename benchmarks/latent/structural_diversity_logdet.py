"""Determinantal diversity penalty on a set of feature vectors."""
import torch


def fragile(features):
    gram = features @ features.T
    return -torch.logdet(gram)  #@ origin

def sound(features):
    gram = features @ features.T
    return -torch.logdet(gram + 1e-3 * torch.eye(len(features)))

def example():
    return ((0.7 * torch.eye(3, 8) + 0.2 * torch.rand(3, 8)).requires_grad_(),)

RANGES = [(-1, 1)]

def witness():
    features = 0.5 * torch.eye(3, 8)
    features[2] = features[0] - features[1]
    return (features.requires_grad_(),)
