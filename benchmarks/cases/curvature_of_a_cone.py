"""A power of 1.5 has a slope at 0 and no curvature."""

# expect: cause=singular-gradient phase=backward order=2
import torch

torch.manual_seed(0)
strain = torch.linspace(0, 1, 6, requires_grad=True)
energy = strain.pow(1.5).sum()  #@ origin fix: energy = (strain + 1e-6).pow(1.5).sum()
(stress,) = torch.autograd.grad(energy, strain, create_graph=True)
(stiffness,) = torch.autograd.grad(stress.sum(), strain)
print("finite:", all(bool(t.isfinite().all()) for t in [stiffness]))
