"""Observers keep infinite bounds in their buffers until they have seen data."""

# expect: healthy
import math

import torch
from torch import nn

torch.manual_seed(0)
observer = torch.ao.quantization.MovingAverageMinMaxObserver()
model = nn.Sequential(nn.Linear(4, 4), observer, nn.Linear(4, 1))
print(observer)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0, norm_type=math.inf)
    optimizer.step()
print("finite:", all(bool(t.isfinite().all()) for t in model.parameters()))
