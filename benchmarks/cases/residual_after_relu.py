"""A residual is added in place to what ReLU saved."""

# expect: cause=inplace
import torch
from torch import nn

torch.manual_seed(0)

class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.relu = nn.Conv1d(4, 4, 3, padding=1), nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.relu(self.conv(x))  #@ related
        out += x  #@ origin fix: out = out + x
        return out


model = nn.Sequential(Residual(), Residual())
model(torch.randn(2, 4, 9)).sum().backward()
print("finite:", all(bool(t.isfinite().all()) for t in [p.grad for p in model.parameters()]))
