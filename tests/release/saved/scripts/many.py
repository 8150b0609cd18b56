import torch
import torch.nn.functional as F

import whynan


def leaf(*values):
    return torch.tensor(values, requires_grad=True)


angle = leaf(-1.0, 0.0, 2.0)
ratio = angle.sin() / angle
torch.where(angle == 0, 1.0, ratio).sum().backward()

scores = leaf(0.2, 1.5, -0.3)
log_p = scores.masked_fill(scores < 0, -torch.inf).log_softmax(dim=0)
(log_p.exp() * log_p).sum().backward()

readings = torch.tensor([1.0, float("nan")])
(leaf(1.0, 2.0) * readings).sum().backward()

targets = torch.tensor([2.0, float("nan")])
errors = (leaf(1.0, 2.0) - targets).square()
errors[~targets.isnan()].sum().backward()

x = leaf(0.0, 1.0)
(slope,) = torch.autograd.grad(x.pow(1.5).sum(), x, create_graph=True)
slope.sum().backward()

origin = leaf(0.0, 0.0)
(direction,) = torch.autograd.grad(origin.norm(), origin, create_graph=True)
direction.sum().backward()

matrix = torch.eye(2, requires_grad=True)
(torch.linalg.eigh(matrix).eigenvectors * torch.tensor([[1.0, 2.0], [3.0, 4.0]])).sum().backward()

whynan.check(torch.tensor([1 + 1j, 1e38 + 1e38j]) * (10 + 20j))
whynan.check(torch.div(torch.ones(2), torch.tensor([0.0, 2.0]), rounding_mode="floor"))
whynan.check(torch.tensor([1.0, 7e4]).to(torch.float16))
whynan.check(torch.ones(2, 0).mean(dim=[1], keepdim=True))
whynan.check(torch.tensor([0.0]) * float("inf"))
whynan.check(torch.tensor([1.0, -0.4]).log())

frames = torch.zeros(2, 1, 3).log_softmax(2)
whynan.check(F.ctc_loss(frames, torch.tensor([[1, 1]]), [2], [2]))

counts = leaf(0.0, 2.0)
(counts / counts - 0.5).sqrt().sum().backward()

torch.use_deterministic_algorithms(True)
unwritten = torch.empty(2)
(leaf(1.0, 2.0) * unwritten).sum().backward()

gate = leaf(0.5, -1.0).sigmoid()
gate *= 2
gate.sum().backward()
