"""Clipped PPO objective on bfloat16 log-probabilities of whole action sequences."""
import torch


def fragile(log_probs, old_log_probs, advantages):
    ratio = (log_probs - old_log_probs).exp()  #@ origin
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()  #@ origin

def sound(log_probs, old_log_probs, advantages):
    ratio = (log_probs - old_log_probs).clamp(max=20).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()

def example():
    old = -5 - 10 * torch.rand(6)
    new = old + 0.2 * torch.rand(6)
    return new.bfloat16().requires_grad_(), old.bfloat16(), (2 * torch.rand(6) - 1).bfloat16()

RANGES = [(-90, 0), (-90, 0), (-1, 1)]

def witness():
    zeros = torch.zeros(6, dtype=torch.bfloat16)
    return zeros.clone().requires_grad_(), zeros - 90, zeros + 1
