"""Binary focal loss with a gamma of one half."""
import torch


def fragile(logits, positive):
    margin = torch.where(positive, logits, -logits)
    focus = (1 - margin.sigmoid()) ** 0.5  #@ origin
    return -(focus * torch.nn.functional.logsigmoid(margin)).mean()

def sound(logits, positive):
    margin = torch.where(positive, logits, -logits)
    focus = (0.5 * torch.nn.functional.logsigmoid(-margin)).exp()
    return -(focus * torch.nn.functional.logsigmoid(margin)).mean()

def example():
    return torch.randn(10, requires_grad=True), torch.rand(10) < 0.3

RANGES = [(-20, 20), (0, 1)]

def witness():
    return torch.full((10,), 20.0, requires_grad=True), torch.ones(10, dtype=torch.bool)
