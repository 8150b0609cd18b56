"""The last interval of a ray, 1e10, does not fit float16."""

# expect: cause=overflow phase=forward
import torch
from torch import nn

torch.manual_seed(0)
field = nn.Linear(3, 1).half()
depths = torch.linspace(2, 6, 8).expand(16, 8)
gaps = torch.cat([depths.diff(), torch.full((16, 1), 1e10)], 1)  #@ fix: gaps = torch.cat([depths.diff(), torch.full((16, 1), 1e2)], 1)
density = field(torch.randn(16, 8, 3).half()).squeeze(-1).relu()
gaps = gaps.type_as(density)  #@ origin
opacity = 1 - torch.exp(-density * gaps)
opacity.float().mean().backward()
print("finite:", all(bool(t.isfinite().all()) for t in [field.weight.grad]))
