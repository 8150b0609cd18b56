"""A gradient penalty takes the root of a slope that is exactly 0."""

# expect: cause=singular-gradient phase=backward
import torch
from torch import nn

torch.manual_seed(0)
critic = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 1))
mixed = (3 * torch.randn(128, 2)).requires_grad_()
with torch.no_grad():
    critic[0].bias.fill_(-1.0)
(slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
steepness = torch.sqrt(torch.sum(slope**2, dim=1))  #@ origin fix: steepness = torch.sqrt(torch.sum(slope**2, dim=1) + 1e-12)
((steepness - 1) ** 2).mean().backward()
print("finite:", all(bool(t.isfinite().all()) for t in [critic[0].weight.grad]))
