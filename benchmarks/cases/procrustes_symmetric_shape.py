"""The SVD of a symmetric shape's covariance has equal singular values."""

# expect: cause=singular-gradient phase=backward
import torch

torch.manual_seed(0)
square = torch.tensor([[1.0, 1], [1, -1], [-1, -1], [-1, 1]])
points = square.clone().requires_grad_()
covariance = points.T @ square  #@ fix: covariance = points.T @ square + torch.diag(torch.tensor([0.0, 0.01]))
u, _, vh = torch.linalg.svd(covariance)  #@ origin
(points @ u @ vh - square.roll(1, 0)).square().sum().backward()
print("finite:", all(bool(t.isfinite().all()) for t in [points.grad]))
