"""Each state is written into the tensor that the last one was read from."""

# expect: cause=inplace
import torch
from torch import nn

torch.manual_seed(0)
cell = nn.Linear(3, 3)
path = torch.zeros(6, 4, 3)
path[0] = torch.randn(4, 3)
for t in range(5):
    change = cell(path[t])  #@ related fix: change = cell(path[t].clone())
    path[t + 1] = path[t] + 0.1 * change  #@ origin
path[-1].square().mean().backward()
print("finite:", all(bool(t.isfinite().all()) for t in [cell.weight.grad]))
