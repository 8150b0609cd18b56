import torch
import torch.distributed as dist


def train(rank):
    dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
    weight = torch.ones(2, requires_grad=True)
    loss = (weight - rank).log().sum()
    loss.backward()
    dist.all_reduce(weight.grad)


torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
