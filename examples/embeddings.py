"""Spreads points over a sphere by pushing them apart. The loss is finite, and the weights still go NaN."""

import torch

torch.manual_seed(0)
points = torch.randn(8, 3, requires_grad=True)
optimizer = torch.optim.Adam([points], lr=0.01)

for _ in range(100):
    unit = torch.nn.functional.normalize(points)
    offsets = unit[:, None] - unit[None, :]
    distance = offsets.square().sum(-1).sqrt()
    loss = -distance.mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

print(f"loss {loss.item():.3f}")
