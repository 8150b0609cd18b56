"""Whitens a batch through the eigenvectors of its regularised covariance."""
import torch


def covariance(centred):
    return centred.T @ centred / len(centred) + 1e-2 * torch.eye(centred.shape[1])

def fragile(batch):
    centred = batch - batch.mean(0)
    values, vectors = torch.linalg.eigh(covariance(centred))  #@ origin
    return (centred @ (vectors * values.rsqrt()) @ vectors.T).relu()

def sound(batch):
    centred = batch - batch.mean(0)
    matrix = covariance(centred)
    scale = matrix.trace()
    root, inverse_root = matrix / scale, torch.eye(3)
    for _ in range(14):
        step = 1.5 * torch.eye(3) - 0.5 * inverse_root @ root
        root, inverse_root = root @ step, step @ inverse_root
    return (centred @ inverse_root * scale.rsqrt()).relu()

def example():
    return (((2 * torch.rand(12, 3) - 1) * torch.tensor([0.4, 1.2, 2.8])).requires_grad_(),)

RANGES = [(-3, 3)]

def witness():
    axes = torch.diag(torch.tensor([1.0, 1.0, 2.0]))
    return (torch.cat([axes, -axes, axes, -axes]).requires_grad_(),)
