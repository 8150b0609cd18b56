"""The default epsilon of normalize is 0 in float16."""

# expect: cause=divide-by-zero phase=forward
import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
embedding = nn.Embedding(10, 8, padding_idx=0).half()
tokens = torch.tensor([[4, 2, 0], [1, 7, 3]])
unit = F.normalize(embedding(tokens), dim=-1)  #@ origin fix: unit = F.normalize(embedding(tokens), dim=-1, eps=1e-3)
(unit @ unit.mT).float().mean().backward()
print("finite:", all(bool(t.isfinite().all()) for t in [embedding.weight.grad]))
