"""Gradient descent written out, on features that were never scaled."""

# expect: cause=divergence
import torch

torch.manual_seed(0)
area = 50 + 100 * torch.rand(64, 1)
price = 3 * area + torch.randn(64, 1)
slope, offset = torch.zeros(1, requires_grad=True), torch.zeros(1, requires_grad=True)
rate = 1e-3  #@ fix: rate = 1e-5
for _ in range(60):
    loss = ((area * slope + offset - price) ** 2).mean()  #@ origin
    loss.backward()
    with torch.no_grad():
        for weight in (slope, offset):
            weight -= rate * weight.grad
            weight.grad.zero_()
print("finite:", all(bool(t.isfinite().all()) for t in [slope, offset]))
