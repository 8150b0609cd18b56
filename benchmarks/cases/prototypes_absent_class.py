"""An episode lacks one class, whose prototype is a mean of nothing."""

# expect: cause=empty-reduction phase=forward
import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
encoder = nn.Linear(10, 6)
optimizer = torch.optim.Adam(encoder.parameters())
for _ in range(12):
    labels = torch.randint(4, (10,))
    embedded = encoder(torch.randn(10, 10))
    prototypes = [embedded[labels == c].mean(0) for c in range(4)]  #@ origin fix: prototypes = [embedded[labels == c].sum(0) / (labels == c).sum().clamp(min=1) for c in range(4)]
    loss = F.cross_entropy(-torch.cdist(embedded, torch.stack(prototypes)), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print("finite:", all(bool(t.isfinite().all()) for t in encoder.parameters()))
