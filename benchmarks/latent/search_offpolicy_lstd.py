"""State values from least-squares temporal differences, under off-policy visit weights."""
import torch

FEATURES = torch.tensor([[0.53, 0.11, -0.2], [1.37, -0.29, 0.1], [0.17, 0.91, 0.4], [-0.23, 0.31, 1.07]])
MOVES = torch.tensor([[0.05, 0.9, 0.05, 0], [0, 0.83, 0.17, 0], [0.1, 0.3, 0.2, 0.4], [0.6, 0.1, 0, 0.3]])
DIFFERENCES = FEATURES - 0.97 * MOVES @ FEATURES

def fragile(visits, rewards):
    weighted = FEATURES.T * visits
    weights = torch.linalg.solve(weighted @ DIFFERENCES, weighted @ rewards)  #@ origin
    return FEATURES @ weights

def sound(visits, rewards):
    weighted = FEATURES.T * visits
    matrix = weighted @ DIFFERENCES
    normal = matrix.T @ matrix + 1e-3 * torch.eye(3)
    return FEATURES @ torch.linalg.solve(normal, matrix.T @ weighted @ rewards)

def example():
    visits = torch.tensor([0.1, 0.8, 0.4, 0.4]) + 0.05 * torch.rand(4)
    return visits, torch.rand(4, requires_grad=True)

RANGES = [(0.05, 1), (-1, 1)]

def witness():
    return torch.tensor([0.0742850764, 0.13, 0.4, 0.3]), torch.ones(4, requires_grad=True)
