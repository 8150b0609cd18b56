"""Top-p sampling masks logits with -inf and sorts them."""

# expect: healthy
import math

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(30, 8), nn.Linear(8, 30))
tokens = torch.tensor([1])
for _ in range(6):
    logits = model(tokens[-1]).detach()
    logits[tokens] = -math.inf
    ranked, order = logits.sort(descending=True)
    ranked[1:][ranked.softmax(0).cumsum(0)[:-1] > 0.8] = -math.inf
    tokens = torch.cat([tokens, order[torch.multinomial(ranked.softmax(0), 1)]])
print(tokens.tolist(), ranked.log_softmax(0)[-1].item())
print("finite:", all(bool(t.isfinite().all()) for t in [ranked[0]]))
