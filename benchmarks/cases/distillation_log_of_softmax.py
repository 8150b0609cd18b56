"""A cold student's softmax underflows before its log is taken."""

# expect: cause=divide-by-zero phase=forward
import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
student, teacher = nn.Linear(16, 10), nn.Linear(16, 10)
optimizer = torch.optim.SGD(student.parameters(), 0.01)
for _ in range(3):
    features = 4 * torch.randn(32, 16)
    soft = F.softmax(student(features) / 0.05, dim=1)  #@ related fix: soft = F.softmax(student(features) / 2, dim=1)
    with torch.no_grad():
        target = teacher(features).softmax(1)
    loss = F.kl_div(soft.log(), target, reduction="batchmean")  #@ origin
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print("finite:", all(bool(t.isfinite().all()) for t in student.parameters()))
