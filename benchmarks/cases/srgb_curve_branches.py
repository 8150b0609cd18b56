"""The sRGB curve takes a root of negative values in the branch that it discards."""

# expect: cause=masked-branch phase=backward
import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
model = nn.Conv2d(3, 3, 1)
linear = model(torch.rand(2, 3, 6, 6))
bright = 1.055 * linear ** (1 / 2.4) - 0.055  #@ origin fix: bright = 1.055 * linear.clamp(min=1e-3) ** (1 / 2.4) - 0.055
encoded = torch.where(linear > 0.0031308, bright, 12.92 * linear)  #@ related
F.l1_loss(encoded, torch.rand_like(encoded)).backward()
print("finite:", all(bool(t.isfinite().all()) for t in [model.weight.grad]))
