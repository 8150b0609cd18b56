"""Expanded squared distances round below 0, and Cholesky refuses the kernel."""

# expect: cause=domain phase=forward
import torch

torch.manual_seed(0)
points = torch.randn(40, 5) * 3
scale = torch.ones((), requires_grad=True)
norms = (points**2).sum(1)
squared = norms[:, None] + norms[None] - 2 * points @ points.T  #@ related fix: squared = (points[:, None] - points).square().sum(-1)
distance = torch.sqrt(squared)  #@ origin
kernel = torch.exp(-distance / scale) + 0.1 * torch.eye(40)
factor = torch.linalg.cholesky(kernel)
factor.diagonal().log().sum().backward()
print("finite:", all(bool(t.isfinite().all()) for t in [scale.grad]))
