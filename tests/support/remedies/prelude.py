"""What every case's script starts with, after the imports in `rig.PRELUDE`."""

import contextlib
import os

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

RANK = int(os.environ["RANK"])
torch.manual_seed(RANK)
BATCHES = torch.randn(4, 4, 8)


@contextlib.contextmanager
def training(model):
    """Prints `trained` if the block has moved the model's weights, and they are still finite."""

    def weights():
        parts = (getattr(weight, "_local_tensor", weight) for weight in model.parameters())
        return torch.cat([part.detach().flatten().float() for part in parts])

    before = weights()
    yield
    assert weights().isfinite().all() and not torch.equal(before, weights())
    os.write(1, b"trained\n")


def train(model=None, loss=lambda model, batch: model(batch).square().mean(), batches=BATCHES, rate=0.05):
    model = DDP(nn.Linear(8, 8)) if model is None else model
    optimizer = torch.optim.SGD(model.parameters(), rate)
    with training(model):
        for batch in batches:
            loss(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()


def shard(*modules):
    from torch.distributed.fsdp import fully_shard

    mesh = torch.distributed.init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    return [fully_shard(module, mesh=mesh) for module in modules][-1]


def gpt(kind="GPT2LMHeadModel", **settings):
    import transformers

    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 16, "bos_token_id": 0, "eos_token_id": None}
    return getattr(transformers, kind)(transformers.GPT2Config(**sizes | settings))


def train_gpt(model, tokens=(1, 2, 3), **arguments):
    from transformers import Trainer, TrainingArguments

    usual = {"use_cpu": True, "max_steps": 3, "learning_rate": 0.01, "save_strategy": "no", "report_to": "none"}
    samples = [{"input_ids": list(tokens), "labels": list(tokens)}] * 64
    with training(model):
        Trainer(model, TrainingArguments("out", **usual | arguments), train_dataset=samples).train()


@contextlib.contextmanager
def ordinary_user():
    """Neither permissions nor the limit on processes bind root."""
    own = os.getresuid()
    os.setresuid(*(own if own[0] else (54321 + RANK, 54321 + RANK, 0)))
    try:
        yield
    finally:
        os.setresuid(*own)
