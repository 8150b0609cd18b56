"""Rays parallel to a slab divide by 0 on purpose."""

# expect: healthy
import torch
from torch import nn

torch.manual_seed(0)
field = nn.Linear(3, 1)
origins, directions = torch.rand(9, 3) - 0.5, torch.eye(3).repeat(3, 1)
inverse = 1 / directions
far = torch.maximum((-1 - origins) * inverse, (1 - origins) * inverse).amin(1, keepdim=True)
field(origins + far * directions).square().mean().backward()
print(f"{far.mean().item():.3f}")
print("finite:", all(bool(t.isfinite().all()) for t in [field.weight.grad]))
