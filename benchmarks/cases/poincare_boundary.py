"""tanh saturates, which puts an embedding on the boundary of the ball."""

# expect: cause=divide-by-zero|domain phase=forward
import torch
from torch import nn

torch.manual_seed(0)
encoder = nn.Linear(8, 4)
tangent = encoder(12 * torch.randn(16, 8))
length = tangent.norm(dim=1, keepdim=True)
radius = torch.tanh(length)  #@ related fix: radius = torch.tanh(length) * (1 - 1e-5)
distance = 2 * torch.atanh(radius)  #@ origin
distance.mean().backward()
print("finite:", all(bool(t.isfinite().all()) for t in [encoder.weight.grad]))
