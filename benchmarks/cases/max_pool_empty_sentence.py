"""An empty sentence pools to -inf, which a linear layer turns into NaN."""

# expect: cause=infinite-constant phase=forward
import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
embed, head = nn.Embedding(20, 8), nn.Linear(8, 2)
tokens = torch.randint(1, 20, (4, 6))
tokens[1, 3:], tokens[2] = 0, 0
hidden = embed(tokens).masked_fill((tokens == 0)[..., None], -float("inf"))  #@ related fix: hidden = embed(tokens).masked_fill((tokens == 0)[..., None], -10.0)
pooled = hidden.max(1).values
logits = head(pooled)  #@ origin
F.cross_entropy(logits, torch.tensor([0, 1, 0, 1])).backward()
print("finite:", all(bool(t.isfinite().all()) for t in [head.weight.grad]))
