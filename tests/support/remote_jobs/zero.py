"""Trains with rankcall.Accelerator and whatever strategy the launcher chose."""

import json
import os
import socket
from pathlib import Path

import torch

from rankcall import Accelerator

accelerator = Accelerator()
torch.manual_seed(0)
inputs = torch.randn(320, 4)
data = torch.utils.data.TensorDataset(inputs, inputs @ torch.arange(4.0))
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.2)
model, optimizer, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(data, batch_size=4))
losses = []
for x, y in loader:
    loss = (model(x).squeeze(1) - y).square().mean()
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
told = {
    "host": socket.gethostname(),
    "losses": losses,
    "weights": [parameter.tolist() for parameter in accelerator.unwrap_model(model).parameters()],
    "zero_stage": model.zero_optimization_stage(),
    "env": dict(os.environ),
}
Path(f"rank-{accelerator.process_index}.json").write_text(json.dumps(told))
accelerator.end_training()
