"""Float16 portfolio return per unit of net exposure; an empty book is handled, a balanced one is not."""
import torch


def fragile(longs, shorts, returns):
    position = longs - shorts
    empty = (position == 0).all(-1, keepdim=True)
    net = position.sum(-1, keepdim=True).masked_fill(empty, 1)
    weights = position.half() / net.half()  #@ origin
    return (weights * returns).sum(-1)

def sound(longs, shorts, returns):
    position = longs - shorts
    gross = position.abs().sum(-1, keepdim=True).clamp(min=1)
    return (position.half() / gross.half() * returns).sum(-1)

def example():
    returns = (0.1 * torch.rand(7) - 0.05).half().requires_grad_()
    return torch.randint(500, 900, (2, 7)), torch.randint(0, 300, (2, 7)), returns

RANGES = [(0, 1000), (0, 800), (-0.25, 0.25)]

def witness():
    longs = torch.arange(100, 800, 50).view(2, 7)
    return longs, longs.roll(1, -1), torch.full((7,), 0.02, dtype=torch.float16, requires_grad=True)
