import contextlib

import torch

import whynan

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
loader = torch.utils.data.DataLoader(torch.tensor([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0], [0.0, 7.0]]), batch_size=2)


def train(**options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in whynan.watch(loader, model, optimizer, **options):
        optimizer.zero_grad()
        model(batch.log()).square().mean().backward()
        optimizer.step()


train(capsule="capsules/skip", on_failure="skip")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


@whynan.guard(model, optimizer, capsule="capsules/guard", on_failure="skip")
def step(spectrum, extras, network):
    optimizer.zero_grad()
    network(spectrum.abs().log()).square().mean().backward()
    optimizer.step()


step(torch.tensor([[1j, 0], [2, 3j]]), {"name": "first", "limits": [1, float("inf")]}, model)
with contextlib.suppress(whynan.NonFiniteError):
    train(capsule="capsules/watch", capsule_weights=True)
