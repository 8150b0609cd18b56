"""A ratio to invalid depths is formed first and masked afterwards."""

# expect: cause=masked-branch phase=backward
import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
model = nn.Conv2d(3, 1, 1)
depth = 10 * torch.rand(2, 1, 6, 6) * (torch.rand(2, 1, 6, 6) > 0.2)
predicted = F.softplus(model(torch.rand(2, 3, 6, 6)))
relative = (predicted - depth).abs() / depth  #@ origin fix: relative = (predicted - depth).abs() / depth.clamp(min=1e-3)
loss = relative[depth > 0].mean()  #@ related
loss.backward()
print("finite:", all(bool(t.isfinite().all()) for t in [model.weight.grad]))
