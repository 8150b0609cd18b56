"""A schedule anneals the temperature to exactly 0."""

# expect: cause=divide-by-zero phase=forward
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(12, 8), nn.Linear(8, 12)).eval()
token = torch.tensor([3])
with torch.inference_mode():
    for temperature in torch.linspace(1, 0, 6).tolist():  #@ fix: for temperature in torch.linspace(1, 0.1, 6).tolist():
        scaled = model(token) / temperature  #@ origin
        token = torch.multinomial(scaled.softmax(-1), 1)[0]
print("finite:", all(bool(t.isfinite().all()) for t in [scaled]))
