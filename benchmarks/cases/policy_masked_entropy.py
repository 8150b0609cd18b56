"""An entropy bonus multiplies a masked action's 0 by its -inf."""

# expect: cause=infinite-constant phase=forward
import math

import torch
from torch import nn

torch.manual_seed(0)
policy = nn.Linear(6, 5)
states, legal = torch.randn(8, 6), torch.rand(8, 5) > 0.3
legal[:, 0] = True
bias = torch.where(legal, 0.0, -math.inf)  #@ related fix: bias = torch.where(legal, 0.0, -1e9)
log_p = (policy(states) + bias).log_softmax(-1)
entropy = -(log_p.exp() * log_p).sum(-1)  #@ origin
(-log_p[:, 0].mean() - 0.01 * entropy.mean()).backward()
print("finite:", all(bool(t.isfinite().all()) for t in [policy.weight.grad]))
