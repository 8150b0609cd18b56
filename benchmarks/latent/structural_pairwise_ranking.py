"""RankNet loss, averaged for each query over the pairs of documents whose grades differ."""
import torch


def fragile(scores, grades):
    losses = []
    for score, grade in zip(scores, grades):
        margins = (score[:, None] - score)[grade[:, None] > grade]
        losses.append(torch.nn.functional.softplus(-margins).mean())  #@ origin
    return torch.stack(losses)

def sound(scores, grades):
    losses = []
    for score, grade in zip(scores, grades):
        margins = (score[:, None] - score)[grade[:, None] > grade]
        losses.append(torch.nn.functional.softplus(-margins).sum() / max(len(margins), 1))
    return torch.stack(losses)

def example():
    return torch.rand(3, 12, requires_grad=True), torch.arange(36).view(3, 12) % 5

RANGES = [(-10, 10), (0, 4)]

def witness():
    grades = torch.arange(36).view(3, 12) % 5
    grades[1] = 2
    return torch.linspace(-1, 1, 36).view(3, 12).requires_grad_(), grades
