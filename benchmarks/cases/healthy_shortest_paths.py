"""Infinite distances stand for missing edges."""

# expect: healthy
import torch

torch.manual_seed(0)
lengths = torch.rand(7, 7, requires_grad=True)
distance = torch.where(torch.rand(7, 7) < 0.25, lengths, torch.inf)
for via in range(7):
    distance = torch.minimum(distance, distance[:, via, None] + distance[via])
print("unreachable:", int(distance.isinf().sum()), distance.max().item())
distance[distance.isfinite()].mean().backward()
print("finite:", all(bool(t.isfinite().all()) for t in [lengths.grad]))
