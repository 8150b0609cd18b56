"""A great-circle distance between a place and itself."""

# expect: cause=singular-gradient phase=backward
import torch

torch.manual_seed(0)
goal = torch.rand(6, 2)
guess = (goal + 0.1 * (torch.arange(6) > 0)[:, None]).requires_grad_()
half = torch.sin((guess - goal) / 2) ** 2
chord = half[:, 0] + guess[:, 0].cos() * goal[:, 0].cos() * half[:, 1]
kilometres = (
    2
    * 6371
    * torch.asin(
        chord.sqrt()  #@ origin fix: (chord + 1e-12).sqrt()
    )
)
kilometres.mean().backward()
print("finite:", all(bool(t.isfinite().all()) for t in [guess.grad]))
