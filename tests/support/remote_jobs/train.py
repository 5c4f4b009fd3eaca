"""Trains with plain torch on different data for each rank, and records the loss and the weights."""

import json
import socket
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
inputs = torch.randn(64, 4)
targets = inputs @ torch.arange(4.0)
weights, losses = torch.zeros(4, requires_grad=True), []
for _ in range(20):
    loss = (inputs @ weights - targets).square().mean()
    (gradient,) = torch.autograd.grad(loss, weights)
    dist.all_reduce(gradient)
    weights.data -= 0.1 * gradient / dist.get_world_size()
    losses.append(loss.item())
told = {"host": socket.gethostname(), "losses": losses, "weights": weights.tolist()}
Path(f"rank-{dist.get_rank()}.json").write_text(json.dumps(told))
dist.destroy_process_group()
