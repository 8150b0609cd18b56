"""With left padding, a causal mask leaves the first query no key."""

# expect: cause=infinite-constant|masked-branch
import torch
from torch import nn

torch.manual_seed(0)
attention = nn.MultiheadAttention(8, 2, batch_first=True)
x = torch.randn(3, 5, 8)
padding = torch.zeros(3, 5, dtype=torch.bool)
padding[1, :2] = True  #@ fix: padding[1, -2:] = True
future = torch.ones(5, 5, dtype=torch.bool).triu(1)
output, _ = attention(x, x, x, key_padding_mask=padding, attn_mask=future)  #@ origin
output[~padding].square().mean().backward()
print("finite:", all(bool(t.isfinite().all()) for t in [attention.in_proj_weight.grad]))
