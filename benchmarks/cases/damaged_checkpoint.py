"""A checkpoint on disk holds a NaN."""

# expect: cause=bad-input
import tempfile

import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
with tempfile.TemporaryDirectory() as folder:
    arrays = {name: tensor.numpy().copy() for name, tensor in model.state_dict().items()}
    arrays["1.running_var"][2] = np.nan  #@ fix: arrays["1.running_var"][2] = 1
    np.savez(f"{folder}/weights.npz", **arrays)
    stored = np.load(f"{folder}/weights.npz")
    state = {name: torch.from_numpy(stored[name]) for name in stored}  #@ origin
model.load_state_dict(state)
model.eval()
with torch.no_grad():
    print(model(torch.randn(3, 4)).argmax(1))
print("finite:", all(bool(t.isfinite().all()) for t in model.buffers()))
