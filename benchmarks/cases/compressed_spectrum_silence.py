"""Power-law compression of a spectrum with digital silence."""

# expect: cause=singular-gradient phase=backward
import torch

torch.manual_seed(0)
gain = torch.ones(33, 1, requires_grad=True)
wave = torch.cat([torch.randn(256), torch.zeros(256)])
spectrum = torch.stft(wave, 64, window=torch.hann_window(64), return_complex=True)
magnitude = spectrum.abs() * gain
compressed = magnitude**0.3  #@ origin fix: compressed = (magnitude + 1e-8) ** 0.3
compressed.mean().backward()
print("finite:", all(bool(t.isfinite().all()) for t in [gain.grad]))
