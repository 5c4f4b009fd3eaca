"""Trains with the Accelerator of the library that the first argument names, and writes each step's loss."""

import importlib
import json
import os
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

accelerator = importlib.import_module(sys.argv[1]).Accelerator()
torch.manual_seed(0)
inputs = torch.randn(2560, 64)
data = TensorDataset(inputs, inputs @ torch.randn(64, 1) / 8)
model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 2))
# Not Adam, whose steps would hide a gradient of the wrong scale.
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data, batch_size=32))
losses = []
for x, y in loader:
    # DeepSpeed casts the weights to the chosen precision, and leaves the inputs to the script.
    x = x.to(next(model.parameters()).dtype)
    loss = (model(x).float() - y).square().mean()
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
told = {"kind": accelerator.distributed_type.value, "device": accelerator.device.type, "losses": losses}
Path(os.environ["LAB_DIR"], f"rank{accelerator.process_index}.json").write_text(json.dumps(told))
accelerator.wait_for_everyone()
accelerator.end_training()
