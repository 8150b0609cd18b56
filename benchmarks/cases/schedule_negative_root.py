"""A NumPy schedule runs past its end and gives a NaN learning rate."""

# expect: cause=bad-input
import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(8):
    with np.errstate(invalid="ignore"):
        rate = 0.1 * np.power(1 - step / 5, 0.9)  #@ fix: rate = 0.1 * np.power(1 - step / 8, 0.9)
    optimizer.param_groups[0]["lr"] = rate
    optimizer.zero_grad()
    model(torch.randn(4, 3)).square().mean().backward()
    optimizer.step()  #@ origin
print("finite:", all(bool(t.isfinite().all()) for t in model.parameters()))
