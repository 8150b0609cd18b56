"""A float16 recurrent cell settles to one of two states; its gradient overflows near the divide."""
import torch

READ = torch.tensor([0.83, -0.47, 0.29, 0.61])

def fragile(cue):
    state = (cue @ READ - 0.377).half()  #@ origin
    for _ in range(16):
        state = (2.5 * state).tanh()  #@ origin
    return state

def sound(cue):
    state = cue @ READ - 0.377
    for _ in range(16):
        state = (2.5 * state).tanh()
    return state.half()

def example():
    cue = torch.tensor([0.8, -0.4, 0.3, 0.5]) + 0.1 * torch.rand(3, 4)
    return (cue.requires_grad_(),)

RANGES = [(-1, 1)]

def witness():
    cue = torch.full((3, 4), 0.7)
    cue[1] = torch.tensor([0.2, 0.1, 0.3, 0.171 / 0.61])
    return (cue.requires_grad_(),)
