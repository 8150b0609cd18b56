import torch

area = torch.tensor([4.0, 0.0, 9.0], requires_grad=True)
side = area.sqrt()
loss = (1 - side).sum()
loss.backward()
