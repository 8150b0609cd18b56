"""A layer resets its weight and forgets its bias."""

# expect: cause=uninitialized
import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
torch.use_deterministic_algorithms(True)  # fills fresh memory with NaN, as chance otherwise does


class GraphLayer(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(before, after))
        self.bias = nn.Parameter(torch.empty(after))  #@ origin fix: self.bias = nn.Parameter(torch.zeros(after))
        nn.init.xavier_uniform_(self.weight)

    def forward(self, x, adjacency):
        return adjacency @ x @ self.weight + self.bias


layer = GraphLayer(6, 3)
F.cross_entropy(layer(torch.randn(9, 6), torch.eye(9)), torch.randint(3, (9,))).backward()
print("finite:", all(bool(t.isfinite().all()) for t in [layer.weight.grad]))
