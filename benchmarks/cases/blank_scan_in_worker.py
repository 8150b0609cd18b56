"""A worker rescales a blank scan in place."""

# expect: cause=divide-by-zero phase=data
import torch
from torch import nn
from torch.nn import functional as F

torch.manual_seed(0)
scans = torch.rand(24, 1, 6, 6)
scans[17] = 0.5


class Scans(torch.utils.data.Dataset):
    def __len__(self):
        return len(scans)

    def __getitem__(self, index):
        scan = scans[index].clone()
        scan -= scan.min()
        scan /= scan.max()  #@ origin fix: scan /= scan.max().clamp(min=1e-6)
        return scan, index % 2


model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(32, 2))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for x, y in torch.utils.data.DataLoader(Scans(), 4, num_workers=1):
    optimizer.zero_grad()
    F.cross_entropy(model(x), y).backward()
    optimizer.step()
print("finite:", all(bool(t.isfinite().all()) for t in model.parameters()))
