"""A log-space recursion sums over cells that cannot be reached yet."""

# expect: cause=infinite-constant phase=backward
import torch
from torch.nn import functional as F

torch.manual_seed(0)
scores = torch.randn(5, 4, requires_grad=True)
impossible = float("-inf")  #@ fix: impossible = -1e9
alpha = torch.full((4,), impossible)
alpha[0] = 0
for frame in scores.log_softmax(1):
    moved = F.pad(alpha[:-1], (1, 0), value=impossible)
    alpha = torch.logsumexp(torch.stack([alpha, moved]), 0) + frame  #@ origin
(-alpha[-1]).backward()
print("finite:", all(bool(t.isfinite().all()) for t in [scores.grad]))
