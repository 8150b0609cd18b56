"""Predicts the distribution of a trip's duration with a mixture density network. The loss goes NaN."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
distance = torch.rand(4096, 1)
duration = 2 * distance + 0.05 * torch.randn(4096, 1)
duration[4000] += 6  # One trip was held up.
loader = DataLoader(TensorDataset(distance, duration), batch_size=32)
model = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 6))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)


def mixture_loss(output, target):
    logits, means, log_scales = output.chunk(3, dim=1)
    log_density = torch.distributions.Normal(means, log_scales.exp(), validate_args=False).log_prob(target)
    likelihood = (logits.softmax(dim=1) * log_density.exp()).sum(dim=1)
    return -likelihood.log().mean()


for epoch in range(3):
    for inputs, target in loader:
        loss = mixture_loss(model(inputs), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")
