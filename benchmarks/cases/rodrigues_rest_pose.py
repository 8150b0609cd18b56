"""A pose that starts at rest has no axis of rotation."""

# expect: cause=divide-by-zero phase=forward step=0
import torch
from torch.nn import functional as F

torch.manual_seed(0)
pose = torch.zeros(5, 3, requires_grad=True)
bones, goal = torch.randn(5, 3), torch.randn(5, 3)
optimizer = torch.optim.Adam([pose], 0.1)


def rotate(vectors, rotation):
    angle = torch.norm(rotation, dim=1, keepdim=True)  #@ related fix: angle = torch.norm(rotation + 1e-6, dim=1, keepdim=True)
    axis = rotation / angle  #@ origin
    along = axis * (axis * vectors).sum(1, keepdim=True)
    return along + (vectors - along) * angle.cos() + torch.linalg.cross(axis, vectors) * angle.sin()


for _ in range(5):
    optimizer.zero_grad()
    F.mse_loss(rotate(bones, pose), goal).backward()
    optimizer.step()
print("finite:", all(bool(t.isfinite().all()) for t in [pose]))
