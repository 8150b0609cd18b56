"""The log of a 0/1 mask is added to logits."""

# expect: healthy
import torch
from torch import nn

torch.manual_seed(0)
policy = nn.Linear(4, 6)
optimizer = torch.optim.Adam(policy.parameters())
for _ in range(4):
    legal = (torch.rand(8, 6) > 0.4).float()
    legal[:, 0] = 1
    actions = torch.distributions.Categorical(logits=policy(torch.randn(8, 4)) + legal.log())
    loss = -actions.log_prob(actions.sample()).mean() - 0.01 * actions.entropy().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"{loss.item():.4f}", actions.logits.argmax(1).tolist())
print("finite:", all(bool(t.isfinite().all()) for t in policy.parameters()))
