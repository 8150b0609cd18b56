"""A scripted activation spells softplus out."""

# expect: cause=overflow phase=forward
import torch
from torch import nn

torch.manual_seed(0)

@torch.jit.script
def mish(x):
    return x * torch.tanh(torch.log(1 + torch.exp(x)))  #@ origin fix: return x * torch.tanh(F.softplus(x))


layer = nn.Linear(4, 4)
output = mish(layer(200 * torch.randn(8, 4)))  #@ origin
output.mean().backward()
print("finite:", all(bool(t.isfinite().all()) for t in [layer.weight.grad]))
