"""A mask of -1e9 overflows float16, and one row is all padding."""

# expect: cause=overflow phase=forward
import torch
from torch import nn

torch.manual_seed(0)
projection = nn.Linear(8, 8).half()
x, keep = torch.randn(3, 4, 8).half(), torch.ones(3, 4).half()
keep[0, 2:], keep[2] = 0, 0
bias = (1 - keep)[:, None] * -1e9  #@ origin fix: bias = (1 - keep)[:, None] * -1e4
weights = (projection(x) @ x.mT + bias).softmax(-1)
(weights @ x).float().square().mean().backward()
print("finite:", all(bool(t.isfinite().all()) for t in [projection.weight.grad]))
