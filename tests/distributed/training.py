"""A small distributed training run, in which one rank can be made to fail in any phase.

As a script: training.py WRAPPER [FAULT RANK [HEALTHY_EPOCHS]]. It does not import whynan.
"""

import atexit
import hashlib
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

STEPS = 5
BAD_STEP = 2


class Samples(torch.utils.data.Dataset):
    def __init__(self, fault):
        self.values = torch.rand(4 * STEPS, 4, generator=torch.Generator().manual_seed(dist.get_rank())) + 1
        self.fault = fault

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        fault = self.fault if index == 4 * BAD_STEP + 1 else ""
        return (self.values[index] - 5 * (fault == "data")).log(), fault  # data


class Network(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.first = nn.Sequential(
            nn.Linear(4, 8), nn.BatchNorm1d(8) if norm else nn.Identity(), nn.Dropout(0.1)
        )
        self.last = nn.Linear(8, 4)
        self.gain = nn.Parameter(torch.ones(4))

    def forward(self, inputs, faults):
        outputs = self.last(self.first(inputs).tanh())
        shift = 100 if "forward" in faults or "exception" in faults else 0
        size = (outputs.square() + 1 - shift).log()  # forward
        if "exception" in faults:
            torch.multinomial(size.softmax(-1), 1)
        if "crash" in faults:
            raise KeyError("the program's own")
        kept = torch.tensor([0.0 if "shard" in faults else 1.0, 1.0, 1.0, 1.0])  # the first is rank 0's shard
        gains = (self.gain * kept).sqrt()  # shard
        return (size * ("backward" not in faults)).sum().sqrt() + gains.sum()  # backward


class Run:
    def __init__(self, wrapper, fault="", guilty=-1, norm=False):
        """`guilty` is the rank that fails, or "all"."""
        # Freeing DDP joins gloo's threads with the GIL held, which now and then hangs plain torch too.
        atexit.register(id, self)
        torch.manual_seed(0)
        self.fault = fault if guilty in ("all", dist.get_rank()) else ""
        self.network = self.model = Network(norm)
        self.wrapper = wrapper
        if wrapper in ("ddp", "compressed"):
            self.model = DistributedDataParallel(self.network)
            if wrapper == "compressed":
                self.model.register_comm_hook(None, fp16_compress_hook)
        elif wrapper in ("fsdp", "hsdp"):
            shape = (dist.get_world_size(),) if wrapper == "fsdp" else (2, dist.get_world_size() // 2)
            mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
            fully_shard(self.network.first, mesh=mesh)
            fully_shard(self.network, mesh=mesh)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.loader = torch.utils.data.DataLoader(Samples(self.fault), batch_size=4)

    def step(self, batch):
        self.optimizer.zero_grad()
        (self.model(*batch) * (1e9 if "cast" in batch[1] else 1)).backward()  # cast
        if self.wrapper == "by hand":
            for parameter in self.model.parameters():
                dist.all_reduce(parameter.grad)
        if "optimizer" in batch[1]:
            self.optimizer.param_groups[0]["lr"] = 1e30
            self.optimizer.param_groups[0]["weight_decay"] = 1e30
            self.optimizer.param_groups[0]["decoupled_weight_decay"] = True
        self.optimizer.step()  # optimizer

    def train(self):
        for batch in self.loader:
            self.step(batch)

    def study(self):
        """Backward passes and updates that are one rank's own affair."""
        probe = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(probe.parameters(), lr=0.01)
        for batch in self.loader:
            self.network(*batch).backward()
        for inputs, _ in self.loader:
            probe(inputs).sum().backward()
            optimizer.step()

    def fingerprint(self):
        """Of this rank's weights, buffers and optimizer state. None unless all are finite."""
        states = (tensor for state in self.optimizer.state.values() for tensor in state.values())
        tensors = [getattr(t, "to_local", t.detach)() for t in (*self.network.state_dict().values(), *states)]
        if not all(tensor.isfinite().all() for tensor in tensors):
            return None
        return hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()


def save(name, **values):
    Path(f"{name}.{dist.get_rank()}.json").write_text(json.dumps(values))


def main(wrapper, fault="", guilty="-1", healthy_epochs="0"):
    run = Run(wrapper, fault, guilty if guilty == "all" else int(guilty))
    try:
        for epoch in reversed(range(int(healthy_epochs) + 1)):
            run.loader.dataset.fault = "" if epoch else run.fault
            if epoch:
                run.train()
        run.train()
        if fault == "study":
            if run.fault:
                run.study()
            dist.barrier()
            run.train()
        save("weights", fingerprint=run.fingerprint())
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(*sys.argv[1:])
