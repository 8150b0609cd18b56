"""The NaN gradient of a discarded branch reaches no weight."""

# expect: healthy
import torch

torch.manual_seed(0)
scale = torch.ones(5, requires_grad=True)
counts = torch.tensor([0.0, 3, 1, 0, 8])
share = counts / counts.sum()
information = torch.where(share > 0, -share * share.log(), 0)
(information * scale).sum().backward()
print("finite:", all(bool(t.isfinite().all()) for t in [scale.grad]))
