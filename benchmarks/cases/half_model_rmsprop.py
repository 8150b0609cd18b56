"""RMSprop's epsilon is 0 in float16."""

# expect: cause=divide-by-zero phase=optimizer step=0
import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(50, 8), nn.Flatten(), nn.Linear(32, 2)).half()
optimizer = torch.optim.RMSprop(model.parameters(), 1e-3)  #@ fix: optimizer = torch.optim.RMSprop(model.parameters(), 1e-3, eps=1e-3)
for _ in range(3):
    loss = F.cross_entropy(model(torch.randint(50, (8, 4))).float(), torch.randint(2, (8,)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()  #@ origin
print("finite:", all(bool(t.isfinite().all()) for t in model.parameters()))
