"""A layer-wise optimizer divides by the norm of a gradient that is 0."""

# expect: cause=divide-by-zero phase=optimizer step=0
import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)

class LayerWise(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                trust = p.norm() / p.grad.norm()  #@ origin fix: trust = p.norm() / (p.grad.norm() + 1e-8)
                p.add_(p.grad, alpha=-group["lr"] * trust.item())


model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
nn.init.zeros_(model[2].weight)
optimizer = LayerWise(model.parameters(), {"lr": 0.01})
for _ in range(3):
    optimizer.zero_grad()
    F.mse_loss(model(torch.randn(8, 4)), torch.randn(8, 1)).backward()
    optimizer.step()
print("finite:", all(bool(t.isfinite().all()) for t in model.parameters()))
