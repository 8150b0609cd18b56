"""A hand-written norm adds its epsilon after the root, and padding has no variance."""

# expect: cause=singular-gradient phase=backward module=1
import torch
from torch import nn

torch.manual_seed(0)

class Norm(nn.Module):
    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        deviation = centred.pow(2).mean(-1, keepdim=True).sqrt()  #@ origin fix: deviation = (centred.pow(2).mean(-1, keepdim=True) + 1e-6).sqrt()
        return centred / (deviation + 1e-6)


model = nn.Sequential(nn.Linear(8, 8, bias=False), Norm(), nn.Linear(8, 1))
frames = nn.utils.rnn.pad_sequence([torch.randn(n, 8) for n in (5, 3, 4)], batch_first=True)
model(frames).square().mean().backward()
print("finite:", all(bool(t.isfinite().all()) for t in [p.grad for p in model.parameters()]))
