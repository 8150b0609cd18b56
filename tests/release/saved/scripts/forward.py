import torch


class Head(torch.nn.Module):
    def forward(self, logits):
        probability = logits.softmax(dim=1)
        return probability.log()


model = torch.nn.Sequential(torch.nn.Linear(2, 2), Head())
torch.nn.init.eye_(model[0].weight)
torch.nn.init.zeros_(model[0].bias)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
dataset = torch.linspace(0, 1, 24).reshape(12, 2)
dataset[9] = torch.tensor([90.0, -90.0])
for batch in torch.utils.data.DataLoader(dataset, batch_size=4):
    score = model(batch)
    for _ in range(3):
        score = score * 0.5
    loss = -score.mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
