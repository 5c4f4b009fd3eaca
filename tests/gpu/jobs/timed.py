"""Two copies of this job take turns at short steps, so that whatever slows the machine slows both alike.

Its arguments are a folder that both share, and 0 or 1 for the copy's place in the order.
"""

import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from common import GPU, LAB, RANK, join, synchronize
from torch.nn.parallel import DistributedDataParallel

TURNS = 20
STEPS = 50  # In a turn.
turns, place = Path(sys.argv[1]), int(sys.argv[2])

join([])
torch.manual_seed(0)
layers = [layer for _ in range(8) for layer in (torch.nn.Linear(128, 128), torch.nn.ReLU())]
model = DistributedDataParallel(torch.nn.Sequential(*layers).to(GPU))
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(RANK)


def take_turn() -> tuple[float, float]:
    """The seconds for a step, and the last loss."""
    began = time.perf_counter()
    for _ in range(STEPS):
        inputs = torch.randn(64, 128, device=GPU)
        loss = (model(inputs) - inputs).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    synchronize()
    return (time.perf_counter() - began) / STEPS, loss.item()


def wait_for(name: str) -> None:
    while not (turns / name).exists():
        time.sleep(0.005)


take_turn()
(turns / f"warm-{place}").touch()
wait_for(f"warm-{1 - place}")
results = []
for turn in range(place, 2 * TURNS, 2):
    if turn:
        wait_for(f"turn-{turn - 1}")
    results.append(take_turn())
    if RANK == 0:
        (turns / f"turn-{turn}").touch()
wait_for(f"turn-{2 * TURNS - 1}")
(LAB / f"rank{RANK}.json").write_text(json.dumps(results))
dist.destroy_process_group()
