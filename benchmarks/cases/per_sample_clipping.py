"""Per-sample gradients are normalized, and one sample's is 0."""

# expect: cause=divide-by-zero
import torch

torch.manual_seed(0)
weight = torch.randn(4)
inputs, signs = torch.randn(16, 4), torch.randn(16).sign()


def hinge(weight, x, sign):
    return torch.relu(1 - sign * (x @ weight))


for _ in range(2):
    gradients = torch.func.vmap(torch.func.grad(hinge), (None, 0, 0))(weight, inputs, signs)
    lengths = gradients.norm(dim=1, keepdim=True)
    unit = gradients / lengths  #@ origin fix: unit = gradients / lengths.clamp(min=1)
    weight = weight - 0.1 * unit.mean(0)
print("weights:", weight.tolist())
print("finite:", all(bool(t.isfinite().all()) for t in [weight]))
