"""Negative log evidence of a noise-free Gaussian process with a squared-exponential kernel."""
import torch


def kernel(points):
    return (-0.5 * (points[:, None] - points).square().sum(-1)).exp()

def fragile(points, values):
    factor = torch.linalg.cholesky(kernel(points))  #@ origin
    white = torch.linalg.solve_triangular(factor, values[:, None], upper=False)
    return 0.5 * white.square().sum() + factor.diagonal().log().sum()

def sound(points, values):
    factor = torch.linalg.cholesky(kernel(points) + 1e-6 * torch.eye(len(points), dtype=points.dtype))
    white = torch.linalg.solve_triangular(factor, values[:, None], upper=False)
    return 0.5 * white.square().sum() + factor.diagonal().log().sum()

def example():
    points = torch.linspace(-2, 2, 5)[:, None] + 0.5 * torch.rand(5, 4, dtype=torch.float64)
    return points.requires_grad_(), torch.rand(5, dtype=torch.float64)

RANGES = [(-3, 3), (-2, 2)]

def witness():
    points = torch.linspace(-2, 2, 20, dtype=torch.float64).view(5, 4).clone()
    points[1] = points[0]
    return points.requires_grad_(), torch.linspace(-1, 1, 5, dtype=torch.float64)
