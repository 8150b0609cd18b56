"""A correlation loss on a batch whose targets are all the same."""

# expect: cause=divide-by-zero phase=forward
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.AdamW(model.parameters())
ratings = torch.cat([torch.randint(5, (24,)), torch.full((8,), 4)]).float()  #@ fix: ratings = torch.randint(5, (32,)).float()
for rating in ratings.split(8):
    pair = torch.stack([model(torch.randn(8, 4))[:, 0], rating])
    loss = 1 - torch.corrcoef(pair)[0, 1]  #@ origin
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print("finite:", all(bool(t.isfinite().all()) for t in model.parameters()))
