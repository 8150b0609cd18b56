import sys

import torch

torch.manual_seed(0)
hours = torch.linspace(0, 10, 8).unsqueeze(1)
model = torch.nn.Sequential(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=float(sys.argv[1]), momentum=0.1, weight_decay=0.001)
for _ in range(30):
    loss = (model(hours) - 3 * hours).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
