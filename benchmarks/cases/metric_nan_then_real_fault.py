"""A logged metric is NaN from the start; the loss fails later for another reason."""

# expect: cause=domain phase=forward step=3
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(3, 1)
variance = nn.Parameter(torch.tensor(0.25))
optimizer = torch.optim.Adam([*model.parameters(), variance], 0.1)
for _ in range(4):
    x = 0.01 * torch.randn(16, 3)
    error = model(x) - model.bias.detach()
    hits = (error > 5).float()
    precision = hits.sum() / hits.sum()
    spread = variance.log()  #@ origin fix: spread = variance.abs().log()
    loss = (spread + error**2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"loss {loss.item():.3f} precision {precision.item():.2f}")
print("finite:", all(bool(t.isfinite().all()) for t in [loss, variance]))
