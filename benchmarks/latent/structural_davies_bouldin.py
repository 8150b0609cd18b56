"""Davies-Bouldin index of three fixed groups of embeddings; fails when two share a centre."""
import torch

OTHERS = ~torch.eye(3, dtype=torch.bool)

def _pairs(groups):
    centres = groups.mean(1)
    scatter = (groups - centres[:, None]).square().sum(-1).mean(-1)
    gaps = (centres[:, None] - centres).square().sum(-1)
    return (scatter[:, None] + scatter)[OTHERS].view(3, 2), gaps[OTHERS].view(3, 2)

def fragile(groups):
    spread, gaps = _pairs(groups)
    gaps = torch.where(spread < 1e-8, 1.0, gaps)
    return (spread / gaps).amax(-1).mean()  #@ origin

def sound(groups):
    spread, gaps = _pairs(groups)
    return (spread / (gaps + 1e-4)).amax(-1).mean()

def example():
    return ((torch.rand(3, 4, 5) + 1.5 * torch.arange(-1, 2).view(3, 1, 1)).requires_grad_(),)

RANGES = [(-3, 3)]

def witness():
    groups = (torch.arange(60.0).view(3, 4, 5) - 30) / 16
    groups[2] = groups[0].flip(0)
    return (groups.requires_grad_(),)
