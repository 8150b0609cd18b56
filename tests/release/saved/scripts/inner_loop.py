import torch

point = torch.tensor([3.0, 4.0], requires_grad=True)
optimizer = torch.optim.LBFGS([point], max_iter=5)


def closure():
    optimizer.zero_grad()
    loss = point.pow(4).sum()
    loss.backward()
    return loss


optimizer.step(closure)
optimizer.step(closure)
