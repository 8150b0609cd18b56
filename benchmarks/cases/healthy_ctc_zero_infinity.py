"""An impossible alignment is dropped, as asked."""

# expect: healthy
import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
model = nn.Linear(6, 8)
log_p = model(torch.randn(5, 2, 6)).log_softmax(-1)
words = torch.tensor([[1, 2, 3, 4], [5, 5, 6, 6]])
loss = F.ctc_loss(log_p, words, (5, 5), (4, 4), zero_infinity=True)
loss.backward()
print(f"{loss.item():.4f}")
print("finite:", all(bool(t.isfinite().all()) for t in [model.weight.grad]))
