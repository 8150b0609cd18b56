"""NumPy standardizes a constant column before torch sees it."""

# expect: cause=bad-input
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
table = np.random.default_rng(0).normal(size=(64, 5))
table[:, 3] = 7.0
with np.errstate(invalid="ignore"):
    table = (table - table.mean(0)) / table.std(0)  #@ fix: table = (table - table.mean(0)) / (table.std(0) + 1e-8)
features = torch.FloatTensor(table)  #@ origin
data = torch.utils.data.TensorDataset(features, torch.randint(2, (64, 1)).float())
model = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 1), nn.Sigmoid())
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for x, y in torch.utils.data.DataLoader(data, 16, shuffle=True):
    optimizer.zero_grad()
    F.binary_cross_entropy(model(x), y).backward()
    optimizer.step()
print("finite:", all(bool(t.isfinite().all()) for t in model.parameters()))
