"""A common mistake: only rank 0 gathers the losses. Under other launchers this job is silent for 30 minutes."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
loss = torch.rand(1)
losses = [torch.empty(1) for _ in range(dist.get_world_size())]
if dist.get_rank() == 0:
    dist.all_gather(losses, loss)
dist.barrier()
