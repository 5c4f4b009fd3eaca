"""An Accelerate script that records all that it sees. It runs once as it is and once with its imports redirected."""

import json
import os
import random
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import DataLoaderConfiguration, GradientAccumulationPlugin, gather_object, set_seed
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

RANKS = int(os.environ.get("WORLD_SIZE", 1))
SCHEDULERS = {
    "linear": lambda optimizer: torch.optim.lr_scheduler.LinearLR(optimizer, 0.2, total_iters=12),
    "cycle": lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=14),
}
TRAININGS = {
    "plain": {},
    "accumulated": {"steps": 3},
    "accumulated over epochs": {"steps": 3, "plugin": {"sync_with_dataloader": False}},
    "synced each batch": {"steps": 2, "plugin": {"sync_each_batch": True}},
    "one cycle": {"scheduler": "cycle"},
    "split": {"loader": {"split_batches": True}, "steps": 2},
    "dispatched": {"loader": {"dispatch_batches": True}, "steps": 2},
    "persistent workers": {"loader": {"dispatch_batches": True}, "workers": 1},
    "seedable": {"loader": {"use_seedable_sampler": True, "data_seed": 5}},
    "bf16": {"mixed_precision": "bf16", "steps": 2},
    "own scheduler steps": {"step_scheduler_with_optimizer": False, "steps": 2},
}


class Stream(IterableDataset):
    def __init__(self, size):
        self.size = size

    def __iter__(self):
        return iter(range(self.size))


def fresh(**options):
    AcceleratorState._reset_state()
    GradientState._reset_state()
    return Accelerator(**options)


def train(steps=1, plugin=None, loader=None, scheduler="linear", workers=0, **options):
    accelerator = fresh(
        gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=steps, **(plugin or {})),
        dataloader_config=DataLoaderConfiguration(**(loader or {})),
        **options,
    )
    set_seed(0)
    data = TensorDataset(torch.arange(41), torch.randn(41, 4), torch.randn(41, 1))
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    shuffled = DataLoader(data, 6, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
    model, optimizer, batches, held_out, schedule = accelerator.prepare(
        model, optimizer, shuffled, DataLoader(data, 6), SCHEDULERS[scheduler](optimizer)
    )
    seen = {key: [] for key in ("batches", "syncs", "rates", "losses", "norms", "metrics", "names", "repeated")}
    for _ in range(2):
        model.train()
        for ids, inputs, targets in batches:
            with accelerator.accumulate(model):
                loss = nn.functional.mse_loss(model(inputs), targets)
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    seen["norms"].append(accelerator.clip_grad_norm_(model.parameters(), 0.5).item())
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            seen["batches"].append(ids.tolist())
            seen["syncs"].append(accelerator.sync_gradients)
            seen["rates"].append(schedule.get_last_lr())
            seen["losses"].append(accelerator.reduce(loss.detach(), "mean").item())
        model.eval()
        for ids, inputs, _ in held_out:
            with torch.no_grad():
                gathered = accelerator.gather_for_metrics({"id": ids, "output": model(inputs)})
            seen["metrics"].append({key: value.tolist() for key, value in gathered.items()})
            seen["names"].append(accelerator.gather_for_metrics([f"row {index}" for index in ids.tolist()]))
            seen["repeated"].append(accelerator.gather_for_metrics(ids.sum().repeat(6)).tolist())
    weights = {name: value.tolist() for name, value in accelerator.unwrap_model(model).state_dict().items()}
    return seen | {"weights": weights, "lengths": [len(batches), len(held_out)]}


def dispatch(choose):
    """The dispatcher needs real ranks, so its share of the property test is here."""
    split, iterable, drop_last = (choose.random() < 0.5 for _ in range(3))
    batch_size = choose.randint(1, 4) * (RANKS if split else 1)
    # With fewer samples, Accelerate hands out empty batches or fails.
    size = choose.randint(batch_size * RANKS if drop_last else RANKS, 40)
    accelerator = fresh(dataloader_config=DataLoaderConfiguration(split_batches=split, dispatch_batches=True))
    set_seed(size)
    source = DataLoader(
        Stream(size) if iterable else range(size), batch_size, shuffle=not iterable, drop_last=drop_last
    )
    loader = accelerator.prepare(source)
    epochs = [[(batch.tolist(), accelerator.gather_for_metrics(batch).tolist()) for batch in loader] for _ in range(2)]
    return [
        (split, iterable, drop_last, batch_size, size),
        epochs,
        None if iterable else len(loader),
        torch.rand(1).item(),
    ]


def helpers():
    accelerator = fresh()
    rank = accelerator.process_index
    ragged = torch.ones(2, rank + 1)
    shares = []
    for padding in (False, True):
        with accelerator.split_between_processes({"a": list(range(7)), "b": torch.arange(7)}, padding) as share:
            shares.append([share["a"], share["b"].tolist()])
    return {
        "kind": accelerator.distributed_type.value,
        "scalar": accelerator.gather(torch.tensor(rank)).tolist(),
        "padded": accelerator.pad_across_processes(ragged, dim=1, pad_index=-1, pad_first=True).tolist(),
        "reduced": [accelerator.reduce(torch.tensor(rank + 1.0), how).item() for how in ("sum", "mean", "max")],
        "objects": gather_object([rank, "x"]),
        "shares": shares,
    }


chooser = random.Random(RANKS)
record = {name: train(**options) for name, options in TRAININGS.items()}
record |= {"dispatcher": [dispatch(chooser) for _ in range(60)], "helpers": helpers()}
last = fresh()
Path(f"record{last.process_index}.json").write_text(json.dumps(record))
last.wait_for_everyone()
last.end_training()
