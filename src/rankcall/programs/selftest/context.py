"""What all stages share: the rank's place, its log, and payloads that any rank can work out."""

from __future__ import annotations

import json
import os
import time
from typing import Any

import torch
import torch.distributed as dist


class Skipped(Exception):
    """The stage does not apply. Every rank decides so without communicating."""


class Corrupted(Exception):
    """What arrived is not what was sent."""


class Context:
    def __init__(self, folder: str, orders: dict[str, Any]) -> None:
        self.orders = orders
        self.rank, self.world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.device = torch.device("cpu")
        self._log = os.open(os.path.join(folder, f"{self.rank}.jsonl"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    @property
    def backend(self) -> str:
        return "nccl" if self.device.type == "cuda" else "gloo"

    def tell(self, **event: object) -> None:
        os.write(self._log, (json.dumps({**event, "at": time.monotonic()}) + "\n").encode())

    def take_device(self) -> None:
        """A job that asks for GPUs and finds none must fail here: a pass on CPU would say nothing about it."""
        wanted, model, uuid = self.orders["device"], "", ""
        if wanted == "gpu" or (wanted == "any" and torch.cuda.is_available()):
            torch.cuda.init()  # type: ignore[no-untyped-call]
            self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(self.device)
            properties = torch.cuda.get_device_properties(self.device)
            model, uuid = properties.name, str(getattr(properties, "uuid", ""))
        self.tell(device={"rank": self.rank, "node": "", "name": str(self.device), "model": model, "uuid": uuid})

    def payload(self, seed: int, count: int) -> torch.Tensor:
        """Every byte is random, so that no kind of damage can hide in a run of zeros."""
        generator = torch.Generator().manual_seed(seed)
        return torch.randint(-(2**31), 2**31 - 1, (count,), generator=generator, dtype=torch.int32).to(self.device)

    def blank(self, count: int) -> torch.Tensor:
        return torch.zeros(count, dtype=torch.int32, device=self.device)

    def settle(self) -> None:
        """NCCL's calls return before their work is done."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def barrier(self) -> None:
        dist.all_reduce(self.blank(1))
        self.settle()

    def verify(self, got: torch.Tensor, expected: torch.Tensor) -> None:
        if not torch.equal(got, expected):
            wrong = (got != expected).flatten().nonzero()
            raise Corrupted(f"{len(wrong):,} of {got.numel():,} elements are wrong, the first at {int(wrong[0]):,}")
