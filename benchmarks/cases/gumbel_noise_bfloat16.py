"""Uniform noise rounds to 1 in bfloat16, so Gumbel noise is infinite."""

# expect: cause=divide-by-zero phase=forward
import torch
from torch import nn

torch.manual_seed(0)
router = nn.Linear(8, 16).bfloat16()
optimizer = torch.optim.SGD(router.parameters(), 0.01)
for _ in range(20):
    logits = router(torch.randn(16, 8).bfloat16())
    uniform = torch.rand(logits.shape).to(logits)  #@ related fix: uniform = torch.rand(logits.shape).clamp(0.01, 0.99).to(logits)
    noise = -torch.log(-torch.log(uniform))  #@ origin
    loss = (logits + noise).softmax(-1)[:, 0].mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print("finite:", all(bool(t.isfinite().all()) for t in router.parameters()))
