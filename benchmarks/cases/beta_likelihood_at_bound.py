"""A proportion of exactly 0 has no finite Beta likelihood."""

# expect: cause=divide-by-zero phase=forward
import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
model = nn.Linear(3, 2)
shares = torch.rand(20)
shares[7] = 0  #@ fix: shares[7] = 1e-4
alpha, beta = (F.softplus(model(torch.randn(20, 3))) + 1).unbind(1)
likelihood = torch.distributions.Beta(alpha, beta).log_prob(shares)  #@ origin
(-likelihood.mean()).backward()
print("finite:", all(bool(t.isfinite().all()) for t in [model.weight.grad]))
