"""The last minibatch holds one transition, whose deviation is undefined."""

# expect: cause=empty-reduction phase=forward step=4
import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
actor = nn.Linear(4, 2)
optimizer = torch.optim.Adam(actor.parameters(), 1e-3)
states, returns, actions = torch.randn(65, 4), torch.randn(65), torch.randint(2, (65,))
for rows in torch.randperm(65).split(16):
    advantage = returns[rows]
    spread = advantage.std()  #@ origin fix: spread = advantage.std(correction=0)
    advantage = (advantage - advantage.mean()) / (spread + 1e-8)
    loss = (F.cross_entropy(actor(states[rows]), actions[rows], reduction="none") * advantage).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print("finite:", all(bool(t.isfinite().all()) for t in actor.parameters()))
