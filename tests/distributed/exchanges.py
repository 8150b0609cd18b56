"""Two ranks run one `trace` after another, and in each a NaN made on rank 1 is exchanged differently."""

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives
from training import save

import whynan


def all_reduce(values):
    dist.all_reduce(values)
    return values


def async_all_reduce(values):
    dist.all_reduce(values, async_op=True).wait()
    return values


def broadcast(values):
    dist.broadcast(values, src=1)
    return values


def all_gather(values):
    parts = [torch.empty_like(values) for _ in range(2)]
    dist.all_gather(parts, values)
    return torch.cat(parts)


def send(values):
    dist.send(values, dst=0) if dist.get_rank() == 1 else dist.recv(values, src=1)
    return values


def functional(values):
    return _functional_collectives.all_reduce(values, "sum", dist.group.WORLD) * 2


def relay(values):
    """Back to its maker, who by then knows it only as something received."""
    values = send(values) * 2
    dist.broadcast(values, src=0)
    return values


def overflow(values):
    return all_reduce(torch.full((3,), 3e38))


def one_sided(values):
    whynan.check(values)
    return all_reduce(values)


dist.init_process_group("gloo")
for exchange in (
    all_reduce,
    async_all_reduce,
    broadcast,
    all_gather,
    send,
    functional,
    relay,
    overflow,
    one_sided,
):
    try:
        with whynan.trace():
            made = (torch.arange(3.0) - dist.get_rank()).sqrt()  # made
            whynan.check(exchange(made))
    except whynan.NonFiniteError as error:
        line = error.finding.origin and error.finding.origin.line
        save(exchange.__name__, rank=error.finding.rank, line=line, was_printed=error.was_printed)
