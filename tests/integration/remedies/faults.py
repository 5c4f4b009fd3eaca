"""The usual faults, each with its remedy behind `fixed`. Arguments: `broken` or `fixed`, and the faults' names."""

import os
import sys
import threading
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

RANK = int(os.environ["RANK"])
LOCK = threading.Lock()


def train(model, steps=3):
    for _ in range(steps):
        model(torch.randn(4, 8)).square().mean().backward()


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.images, self.text = nn.Linear(32, 8), nn.Linear(8, 8)

    def forward(self, words, picture, weight=1):
        if picture is not None:
            words = words + weight * self.images(picture)
        return self.text(words)


def shard(model, *parts):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*parts, model):
        fully_shard(part, mesh=mesh)
    return model


def unused_parameters(fixed):
    model = DistributedDataParallel(Branching(), find_unused_parameters=fixed)
    for step in range(4):
        loss = model(torch.randn(4, 8), None if (RANK, step) == (1, 2) else torch.randn(4, 32)).mean()
        loss.backward()
        dist.all_reduce(loss.detach())


def skipped_module(fixed):
    model = Branching()
    shard(model, model.images, model.text)
    for step in range(4):
        picture, weight = torch.randn(4, 32), 1
        if (RANK, step) == (1, 2):
            picture, weight = (torch.zeros(4, 32), 0) if fixed else (None, 1)
        model(torch.randn(4, 8), picture, weight).mean().backward()


def generation(fixed):
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=16, bos_token_id=0, eos_token_id=None))
    shard(model, *model.transformer.h).eval()
    model.generate(torch.ones(1, 2, dtype=torch.long), max_new_tokens=2 + 2 * RANK, synced_gpus=fixed, pad_token_id=0)


def evaluate_unwrapped(fixed):
    model = DistributedDataParallel(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)))
    train(model)
    if RANK == 0:
        with torch.no_grad():
            (model.module if fixed else model).eval()(torch.randn(4, 8))


def one_dtype(fixed):
    count = torch.tensor([3] if RANK else [2.5])
    dist.all_reduce(count.float() if fixed else count)


def equal_steps(fixed):
    model = DistributedDataParallel(nn.Linear(8, 8))
    batches = iter(torch.randn(4 - RANK, 4, 8))
    while True:
        batch = next(batches, None)
        more = torch.tensor(int(batch is not None))
        if fixed:
            dist.all_reduce(more, op=dist.ReduceOp.MIN)
        if not more:
            break
        loss = model(batch).mean()
        loss.backward()
        dist.all_reduce(loss.detach())


def save_on_every_rank(fixed):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    model = shard(nn.Linear(8, 8))
    train(model)
    if fixed or RANK == 0:
        weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    if RANK == 0:
        torch.save(weights, "whole.pt")


class SlowToSave:
    def __init__(self, seconds):
        self.seconds = seconds

    def __reduce__(self):
        time.sleep(self.seconds)
        return int, ()


def wait_for_the_writer(fixed):
    if RANK == 0:
        torch.save(SlowToSave(1 if fixed else 300), "best.pt")
    while not os.path.exists("best.pt"):
        time.sleep(0.05)
    if fixed:
        dist.barrier()
    torch.load("best.pt", weights_only=False)


def file_on_every_node(fixed):
    if (int(os.environ["LOCAL_RANK"]) if fixed else RANK) == 0:
        torch.save([1, 2], "index.pt")
    dist.barrier()
    torch.load("index.pt")


class Guarded(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        with LOCK:
            return torch.randn(8)


def no_fork(fixed):
    model = DistributedDataParallel(nn.Linear(8, 1))
    loader = torch.utils.data.DataLoader(
        Guarded(), 4, num_workers=1, multiprocessing_context="spawn" if fixed else "fork"
    )
    if RANK == 0:
        LOCK.acquire()  # As a logging or metrics thread may hold it at the moment of the fork.
    for batch in loader:
        model(batch).mean().backward()


def install(fixed):
    import project_helpers  # noqa: F401 (The test puts its folder on PYTHONPATH.)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for name in sys.argv[2:]:
        globals()[name](sys.argv[1] == "fixed")
        dist.barrier()
        print(f"{name} went through", flush=True)
    dist.destroy_process_group()
