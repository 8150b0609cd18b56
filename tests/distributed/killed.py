"""Each rank makes a finding of its own, and then rank 1 is killed. With an argument, rank 1 is only slow."""

import os
import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
weight = torch.zeros(1, requires_grad=True)
(weight.sqrt() if dist.get_rank() else weight.log()).backward()
dist.barrier()
if dist.get_rank():
    time.sleep(7)  # Rank 0 has given up waiting by then.
    if not sys.argv[1:]:
        os.kill(os.getpid(), 9)
