"""A Cox model exponentiates risks made from unscaled covariates."""

# expect: cause=overflow phase=forward
import torch
from torch import nn

torch.manual_seed(0)
covariates = torch.cat([torch.randn(40, 3), 900 * torch.rand(40, 1)], 1)
model = nn.Linear(4, 1)
nn.init.constant_(model.weight, 0.2)
risk = model(covariates).squeeze(1)
at_risk = risk.exp().cumsum(0).log()  #@ origin fix: at_risk = risk.logcumsumexp(0)
(at_risk - risk)[torch.rand(40) < 0.7].mean().backward()
print("finite:", all(bool(t.isfinite().all()) for t in [model.weight.grad]))
