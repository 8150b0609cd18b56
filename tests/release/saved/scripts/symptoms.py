import torch

zero = torch.zeros(2)
zero.log().sum().item()
(zero / zero).argmax()
if not (zero - 1).sqrt().isfinite().all():
    pass

norm = torch.nn.BatchNorm1d(1)
norm(torch.tensor([[1e30], [-1e30]]))

weight = torch.ones(2, requires_grad=True)
with torch.no_grad():
    weight /= zero


class Scans(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        scan = torch.full((2,), float(index))
        return scan / scan.max()


for batch in torch.utils.data.DataLoader(Scans(), batch_size=2):
    (batch * torch.ones(2, requires_grad=True)).sum().backward()

half = torch.zeros(2, dtype=torch.float16, requires_grad=True)
adam = torch.optim.Adam([half])
(half * 0).sum().backward()
adam.step()

scaled = torch.zeros(1, requires_grad=True)
optimizer = torch.optim.SGD([scaled], lr=0.1)
scaler = torch.amp.GradScaler("cpu", init_scale=0.125)
for _ in range(6):
    optimizer.zero_grad()
    scaler.scale((scaled.half().float() * 1e9).sum()).backward()
    scaler.step(optimizer)
    scaler.update()

logits = torch.tensor([200.0, 1.0]).exp()
torch.multinomial(logits / logits.sum(), 1)
