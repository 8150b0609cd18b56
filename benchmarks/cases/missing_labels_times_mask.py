"""Missing labels are multiplied by a mask, which does not remove them."""

# expect: cause=bad-input phase=data
import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
labels = np.random.default_rng(0).normal(size=(32, 3)).astype("float32")
labels[21, 1] = np.nan


class Assays(torch.utils.data.Dataset):
    def __len__(self):
        return len(labels)

    def __getitem__(self, index):
        return {"x": torch.randn(4), "y": torch.tensor(labels[index])}  #@ origin fix: return {"x": torch.randn(4), "y": torch.tensor(np.nan_to_num(labels[index]))}


model = nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for batch in torch.utils.data.DataLoader(Assays(), 8):
    known = ~batch["y"].isnan()
    loss = ((model(batch["x"]) - batch["y"]) ** 2 * known).sum() / known.sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print("finite:", all(bool(t.isfinite().all()) for t in model.parameters()))
