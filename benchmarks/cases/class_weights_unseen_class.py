"""A class that never occurs gets an infinite weight, which label smoothing uses."""

# expect: cause=divide-by-zero phase=forward
import torch
from torch import nn

torch.manual_seed(0)
labels = torch.randint(4, (64,))
counts = torch.bincount(labels, minlength=5)
weights = len(labels) / counts  #@ origin fix: weights = len(labels) / counts.clamp(min=1)
criterion = nn.CrossEntropyLoss(weight=weights, label_smoothing=0.1)
model = nn.Linear(6, 5)
criterion(model(torch.randn(64, 6)), labels).backward()
print("finite:", all(bool(t.isfinite().all()) for t in [model.weight.grad]))
