"""A hard Dice term for a class that is neither present nor predicted."""

# expect: cause=divide-by-zero phase=forward
import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
model = nn.Conv2d(1, 3, 3, padding=1)
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for _ in range(3):
    images, labels = torch.randn(4, 1, 8, 8), torch.randint(2, (4, 8, 8))
    target = F.one_hot(labels, 3).permute(0, 3, 1, 2).float()
    volume = target.sum((0, 2, 3))
    weight = 1 / volume**2  #@ origin fix: weight = 1 / volume.clamp(min=1) ** 2
    probability = model(images).softmax(1)
    overlap = (weight * (probability * target).sum((0, 2, 3))).sum()
    loss = 1 - 2 * overlap / (weight * (probability + target).sum((0, 2, 3))).sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print("finite:", all(bool(t.isfinite().all()) for t in model.parameters()))
