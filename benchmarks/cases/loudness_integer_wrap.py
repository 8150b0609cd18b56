"""Squares of 16-bit samples wrap around, so an energy is negative."""

# expect: cause=domain phase=forward
import torch
from torch import nn

torch.manual_seed(0)
samples = (torch.randn(12, 4) * 9000).to(torch.int16)
energy = (samples * samples).float().mean(1)  #@ related fix: energy = samples.float().square().mean(1)
loudness = torch.log10(energy + 1)  #@ origin
model = nn.Linear(1, 1)
model(loudness[:, None]).square().mean().backward()
print("finite:", all(bool(t.isfinite().all()) for t in [model.weight.grad]))
