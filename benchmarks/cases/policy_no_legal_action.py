"""A terminal state has no legal action, and Categorical refuses its logits."""

# expect: cause=infinite-constant phase=forward
import torch
from torch import nn

torch.manual_seed(0)
policy = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4))
states, legal = torch.randn(8, 6), torch.rand(8, 4) > 0.2
legal[5] = False
logits = policy(states)
logits = logits.masked_fill(~legal, float("-inf"))  #@ related fix: logits = logits.masked_fill(~legal, -1e9)
distribution = torch.distributions.Categorical(logits=logits)  #@ origin
(-distribution.log_prob(distribution.sample()).mean()).backward()
print("finite:", all(bool(t.isfinite().all()) for t in [p.grad for p in policy.parameters()]))
