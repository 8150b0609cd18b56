"""Anticorrelated images have a negative contrast term, which is raised to a fraction."""

# expect: cause=domain phase=forward
import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
model = nn.Conv2d(1, 1, 3, padding=1)
target = torch.rand(6, 1, 16, 16)
output, terms = model(target) - target, []
for _ in range(3):
    x, y = (t - t.mean((1, 2, 3), keepdim=True) for t in (output, target))
    terms.append(2 * (x * y).mean((1, 2, 3)) / ((x * x + y * y).mean((1, 2, 3)) + 1e-4))
    output, target = F.avg_pool2d(output, 2), F.avg_pool2d(target, 2)
levels = torch.stack(terms, 1)  #@ fix: levels = (torch.stack(terms, 1) + 1) / 2
similarity = torch.prod(levels ** torch.tensor([0.2, 0.3, 0.5]), dim=1)  #@ origin
(1 - similarity.mean()).backward()
print("finite:", all(bool(t.isfinite().all()) for t in [model.weight.grad]))
