"""CTC loss of eight-symbol transcripts over twelve frames; each repeated symbol needs one more frame."""
import torch

FRAMES, SYMBOLS = torch.full((2,), 12), torch.full((2,), 8)

def fragile(logits, targets):
    return torch.nn.functional.ctc_loss(logits.log_softmax(-1), targets, FRAMES, SYMBOLS)  #@ origin

def sound(logits, targets):
    return torch.nn.functional.ctc_loss(logits.log_softmax(-1), targets, FRAMES, SYMBOLS, zero_infinity=True)

def example():
    return torch.rand(12, 2, 10, requires_grad=True), 1 + torch.arange(16).view(2, 8) % 9

RANGES = [(-6, 6), (1, 9)]

def witness():
    targets = torch.tensor([[1, 2, 3, 4, 5, 6, 7, 8], [3, 3, 3, 7, 7, 7, 2, 2]])
    return torch.zeros(12, 2, 10, requires_grad=True), targets
