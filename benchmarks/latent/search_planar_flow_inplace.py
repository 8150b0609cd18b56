"""Log-determinant of a planar flow that lacks the invertibility constraint, computed in place."""
import torch

W, U, BIAS = (1.13, -0.71), (-0.94, 0.64), 0.23

def fragile(points):
    hidden = (W[0] * points[:, 0]).add_(points[:, 1] * W[1]).add_(BIAS).tanh_()
    determinant = hidden.square().neg_().add_(1)
    determinant.mul_(W[0] * U[0] + W[1] * U[1]).add_(1)
    return determinant.abs().log_()  #@ origin

def sound(points):
    hidden = (W[0] * points[:, 0]).add_(points[:, 1] * W[1]).add_(BIAS).tanh_()
    determinant = hidden.square().neg_().add_(1)
    determinant.mul_(W[0] * U[0] + W[1] * U[1]).add_(1)
    return determinant.abs().add_(1e-6).log_()

def example():
    return ((torch.tensor([1.0, -1.5]) + torch.rand(4, 2)).requires_grad_(),)

RANGES = [(-3, 3)]

def witness():
    return (torch.tensor([[1.5, -1], [0.57606956, 0.3], [2, -1], [1, -0.5]], requires_grad=True),)
