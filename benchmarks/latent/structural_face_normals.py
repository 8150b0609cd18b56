"""Lambertian shading of triangles from their unit normals."""
import torch

LIGHT = torch.tensor([0.36, 0.48, 0.8])

def fragile(triangles):
    a, b, c = triangles.unbind(1)
    normals = torch.linalg.cross(b - a, c - a)
    normals = normals / normals.norm(dim=-1, keepdim=True)  #@ origin
    return (normals @ LIGHT).relu()

def sound(triangles):
    a, b, c = triangles.unbind(1)
    normals = torch.linalg.cross(b - a, c - a)
    normals = normals * (normals.square().sum(-1, keepdim=True) + 1e-12).rsqrt()
    return (normals @ LIGHT).relu()

def example():
    return ((torch.eye(3) + 0.2 * torch.rand(4, 3, 3)).requires_grad_(),)

RANGES = [(-2, 2)]

def witness():
    triangles = torch.eye(3).repeat(4, 1, 1)
    triangles[2] = torch.tensor([[0.25, 0.5, -1], [0.5, 1, -0.25], [0.75, 1.5, 0.5]])
    return (triangles.requires_grad_(),)
