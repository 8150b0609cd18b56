"""Missing readings are counted, shown and filled before use."""

# expect: healthy
import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
readings = np.random.default_rng(0).normal(size=(20, 4)).astype("float32")
readings[::3, 1] = np.nan
x = torch.from_numpy(readings)
print(x[:2], int(x.isnan().sum()))
if x.isnan().any():
    x = torch.where(x.isnan(), x.nanmedian(0).values, x)
model = nn.Linear(4, 1)
model(x).square().mean().backward()
print("finite:", all(bool(t.isfinite().all()) for t in [model.weight.grad]))
