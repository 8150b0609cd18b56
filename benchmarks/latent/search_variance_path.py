"""Mean volatility along Euler steps of a Heston variance process, under fixed common random numbers."""
import torch

SHOCKS = (0.41, -0.93, -1.27, -0.68, -1.90940654, 0.55, 1.12, -0.24)
SPEED, LEVEL, VOL_OF_VOL, STEP = 1.5, 0.04, 0.24, 1 / 12

def fragile(variance):
    total = 0
    for shock in SHOCKS:
        volatility = variance.sqrt()  #@ origin
        total = total + volatility
        variance = variance + SPEED * (LEVEL - variance) * STEP + VOL_OF_VOL * volatility * STEP**0.5 * shock
    return total / len(SHOCKS)

def sound(variance):
    total = 0
    for shock in SHOCKS:
        volatility = variance.clamp(min=1e-12).sqrt()
        total = total + volatility
        variance = variance + SPEED * (LEVEL - variance) * STEP + VOL_OF_VOL * volatility * STEP**0.5 * shock
    return total / len(SHOCKS)

def example():
    return ((0.15 + 0.2 * torch.rand(2, dtype=torch.float64)).requires_grad_(),)

RANGES = [(0.001, 1)]

def witness():
    return (torch.tensor([0.2, 0.00588823], dtype=torch.float64, requires_grad=True),)
