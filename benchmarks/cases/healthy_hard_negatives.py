"""Mining excludes pairs with infinities, and some anchors have no positive."""

# expect: healthy
import math

import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
encoder = nn.Linear(6, 4)
labels = torch.tensor([0, 0, 1, 1, 2, 3])
embedded = F.normalize(encoder(torch.randn(6, 6)))
distance = torch.cdist(embedded, embedded)
same = labels[:, None] == labels
positive = distance.masked_fill(~same | torch.eye(6, dtype=torch.bool), -math.inf).amax(1)
negative = distance.masked_fill(same, math.inf).amin(1)
loss = F.relu(positive - negative + 0.5).mean()
loss.backward()
print(f"{loss.item():.4f}")
print("finite:", all(bool(t.isfinite().all()) for t in [encoder.weight.grad]))
