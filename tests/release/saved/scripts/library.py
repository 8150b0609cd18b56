import scoring
import torch

chance = torch.tensor([0.5, 0.0], requires_grad=True)
scoring.surprise(chance).mean().backward()
