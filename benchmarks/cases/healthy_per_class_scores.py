"""Scores of absent classes are 0 / 0, and are left out of the mean."""

# expect: healthy
import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
model = nn.Linear(4, 6)
labels = torch.randint(3, (30,))
logits = model(torch.randn(30, 4))
F.cross_entropy(logits, labels).backward()
confusion = torch.bincount(6 * labels + logits.argmax(1), minlength=36).view(6, 6).float()
recall = confusion.diag() / confusion.sum(1)
print(f"{recall.nanmean().item():.3f} {recall[~recall.isnan()].min().item():.3f}")
recall[recall != recall] = 0
print(recall.tolist())
print("finite:", all(bool(t.isfinite().all()) for t in [model.weight.grad]))
