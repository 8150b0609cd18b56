"""Reflectance of a glass chosen from a catalogue; one doped glass has a weak line in the visible."""
import torch

STRENGTH = torch.linspace(1.0, 1.9, 40, dtype=torch.float64)
LINE_STRENGTH = torch.full((40,), 0.21, dtype=torch.float64)
LINE_MICRONS = torch.linspace(0.12, 0.22, 40, dtype=torch.float64)
LINE_STRENGTH[27], LINE_MICRONS[27] = 4e-4, 0.5863

def fragile(microns, glass):
    squared = microns.square()
    base = 1 + STRENGTH[glass] * squared / (squared - 0.006)
    line = LINE_STRENGTH[glass] * squared / (squared - LINE_MICRONS[glass].square())  #@ origin
    index = (base + line).sqrt()  #@ origin
    return ((index - 1) / (index + 1)).square()

def sound(microns, glass):
    squared = microns.square()
    base = 1 + STRENGTH[glass] * squared / (squared - 0.006)
    detuning = squared - LINE_MICRONS[glass].square()
    line = LINE_STRENGTH[glass] * squared * detuning / (detuning.square() + 1e-6)
    index = (base + line).sqrt()
    return ((index - 1) / (index + 1)).square()

def example():
    return (0.62 + 0.3 * torch.rand(2, dtype=torch.float64)).requires_grad_(), torch.randint(20, (2,))

RANGES = [(0.38, 1.6), (0, 39)]

def witness():
    return torch.tensor([0.7, 0.58628], dtype=torch.float64, requires_grad=True), torch.tensor([3, 27])
