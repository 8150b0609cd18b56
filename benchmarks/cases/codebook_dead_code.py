"""A code that no vector chose is updated to 0 / 0."""

# expect: cause=divide-by-zero phase=forward module=1
import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)

class Quantizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", 3 * torch.randn(16, 4))

    def forward(self, z):
        chosen = F.one_hot(torch.cdist(z, self.codes).argmin(1), 16).float()
        quantized = chosen @ self.codes
        with torch.no_grad():
            centres = chosen.T @ z / chosen.sum(0)[:, None]  #@ origin fix: centres = chosen.T @ z / chosen.sum(0)[:, None].clamp(min=1)
            self.codes.data.mul_(0.9).add_(centres, alpha=0.1)
        return z + (quantized - z).detach()


model = nn.Sequential(nn.Linear(6, 4), Quantizer(), nn.Linear(4, 6))
optimizer = torch.optim.Adam(model.parameters())
for _ in range(4):
    x = torch.randn(32, 6)
    optimizer.zero_grad()
    F.mse_loss(model(x), x).backward()
    optimizer.step()
print("finite:", all(bool(t.isfinite().all()) for t in model.parameters()))
