"""Spectral normalization of a layer that starts at zero."""

# expect: cause=divide-by-zero phase=forward
import torch
from torch import nn

torch.manual_seed(0)
layer = nn.utils.spectral_norm(nn.Linear(6, 6))
nn.init.zeros_(layer.weight_orig)  #@ fix: nn.init.normal_(layer.weight_orig, std=1e-3)
model = nn.Sequential(nn.Linear(4, 6), layer)
output = model(torch.randn(5, 4))  #@ origin
output.square().mean().backward()
print("finite:", all(bool(t.isfinite().all()) for t in [model[0].weight.grad]))
