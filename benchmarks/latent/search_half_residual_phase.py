"""Phase, in float16, of one frequency bin of an audio frame after a known echo is subtracted."""
import torch

_angles = 2 * torch.pi * 3 * torch.arange(16.0) / 16
BASIS = torch.stack([_angles.cos(), -_angles.sin()]).half()
ECHO = torch.tensor([2.63, -1.91], dtype=torch.float16)

def fragile(frame):
    real, imaginary = ((BASIS * frame).sum(-1) - ECHO).unbind()
    return torch.atan2(imaginary, real)  #@ origin

def sound(frame):
    real, imaginary = ((BASIS * frame).sum(-1) - ECHO).unbind()
    silent = torch.maximum(real.abs(), imaginary.abs()) < 0.02
    return torch.atan2(imaginary.masked_fill(silent, 0), real.masked_fill(silent, 1))

def example():
    return ((0.2 * torch.rand(16) - 0.1).half().requires_grad_(),)

RANGES = [(-1, 1)]

def witness():
    frame = torch.tensor([2.632, -1.911]) @ BASIS.float() / 8
    return (frame.half().requires_grad_(),)
