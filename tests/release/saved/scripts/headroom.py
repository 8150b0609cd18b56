import torch

torch.manual_seed(0)
torch.autograd.set_detect_anomaly(True)
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
torch.nn.init.constant_(model[1].bias, 3e4)
optimizers = [torch.optim.SGD(layer.parameters(), lr=1e-6) for layer in model]
for _ in range(3):
    model.zero_grad()
    with torch.autocast("cpu", torch.float16):
        output = model(torch.ones(2, 2))
    output.float().logsumexp(1).mean().backward()
    for optimizer in optimizers:
        optimizer.step()
