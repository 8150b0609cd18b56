"""A tensor hook normalizes rows of a gradient, some of which are 0."""

# expect: cause=divide-by-zero phase=backward
import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
model = nn.Linear(5, 5)


def normalize(gradient):
    return gradient / gradient.norm(dim=1, keepdim=True)  #@ origin fix: return F.normalize(gradient, dim=1)


logits = model(torch.randn(6, 5))
logits.register_hook(normalize)
F.cross_entropy(logits, torch.tensor([1, 2, -100, 0, 4, 3])).backward()
print("finite:", all(bool(t.isfinite().all()) for t in [model.weight.grad]))
