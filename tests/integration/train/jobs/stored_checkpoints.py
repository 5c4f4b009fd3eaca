"""The run that saved checkpoints-format-1.tar.xz. That file is never made again: it stands for users' checkpoints.

For a new format, run this script in an empty folder and keep the archive that it writes beside the older ones.
"""

import random
import tarfile

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from rankcall import Accelerator
from rankcall.train.checkpoint.atomic import FORMAT
from rankcall.utils import FullyShardedDataParallelPlugin, set_seed

SAVED_AT = 6
PRECISIONS = {"whole": "fp16", "sharded": "no"}


class Scale(nn.Module):
    """Autocast leaves a product in fp32, so every CPU gets the same numbers."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(2))

    def forward(self, x):
        return x * self.weight


class Progress:
    step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


def train(accelerator, save_to=None, resume_from=None):
    """What each step of three epochs saw."""
    set_seed(1 if resume_from else 0)
    if accelerator.scaler:
        accelerator.scaler.set_growth_interval(2)
    model, progress, seen = Scale(), Progress(), []
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
    loader = DataLoader(torch.arange(8.0), 2, shuffle=True)
    model, optimizer, schedule, loader = accelerator.prepare(model, optimizer, schedule, loader)
    accelerator.register_for_checkpointing(progress)
    if resume_from:
        accelerator.load_state(resume_from)
    while progress.step < 3 * len(loader):
        for batch in accelerator.skip_first_batches(loader, progress.step % len(loader)):
            noise = torch.rand(1).item() + random.random() + np.random.rand()
            loss = (model(batch) - noise).square().mean()
            accelerator.backward(loss)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            scale = accelerator.scaler.get_scale() if accelerator.scaler else 1.0
            seen.append(torch.tensor([*batch.tolist(), noise, loss.item(), *schedule.get_last_lr(), scale]))
            progress.step += 1
            if save_to and progress.step == SAVED_AT:
                accelerator.save_state(save_to)
    return seen


def without_owner(entry):
    entry.uid = entry.gid = entry.mtime = 0
    entry.uname = entry.gname = ""
    return entry


if __name__ == "__main__":
    train(Accelerator(cpu=True, mixed_precision=PRECISIONS["whole"]), save_to="whole")
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2)
    train(Accelerator(cpu=True, fsdp_plugin=plugin, mixed_precision=PRECISIONS["sharded"]), save_to="sharded")
    with tarfile.open(f"checkpoints-format-{FORMAT}.tar.xz", "w:xz") as archive:
        for name in PRECISIONS:
            archive.add(name, filter=without_owner)
