"""Squares overflow float16 in a norm, whose output stays finite."""

# expect: cause=overflow phase=forward module=norm
import torch
from torch import nn

torch.manual_seed(0)

class RMSNorm(nn.Module):
    def forward(self, x):
        power = (x * x).mean(-1, keepdim=True)  #@ origin fix: power = x.float().square().mean(-1, keepdim=True)
        return (x / (power + 1e-5).sqrt() * power.sqrt().tanh()).to(x.dtype) * (power / (power + 1)).to(x.dtype)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm = nn.Linear(8, 8), RMSNorm()

    def forward(self, x):
        return self.norm(self.up(x))


model = Block().half()
inputs = torch.randn(6, 8).half()
inputs[2] *= 900
model(inputs).float().square().mean().backward()
print("finite:", all(bool(t.isfinite().all()) for t in [model.up.weight.grad]))
