"""Log-irradiance from a positive light map; bicubic sampling undershoots zero in one shadow."""
import torch

_rows, _columns = torch.meshgrid(torch.arange(16.0), torch.arange(16.0), indexing="ij")
LIGHT = 1 + 0.2 * (0.7 * _rows).sin() * (0.5 * _columns).cos()
LIGHT[4:6, 9:11] = 0.2894

def _sample(uv, mode):
    grid = uv[None, None]
    return torch.nn.functional.grid_sample(LIGHT[None, None], grid, mode, "border", True).flatten()

def fragile(uv, gain):
    return (gain * _sample(uv, "bicubic")).log2()  #@ origin

def sound(uv, gain):
    return (gain * _sample(uv, "bilinear")).log2()

def example():
    return (0.1 + 0.8 * torch.rand(2, 2)).requires_grad_(), 1 + torch.rand(1)

RANGES = [(-1, 1), (0.5, 4)]

def witness():
    return torch.tensor([[0.5, 0.5], [0.267, -0.400]], requires_grad=True), torch.ones(1)
