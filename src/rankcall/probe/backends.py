"""The backends of torch.distributed, as the probe needs to know them."""

from __future__ import annotations

import re
from typing import Any

# Until then a batch of sends and recvs took a collective's number, so the numbers of healthy ranks could differ.
NCCL_RECORDED_FROM = (2, 6)


def version_of(torch: Any) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))


def backends_of(c10d: Any, backend: object) -> list[str]:
    """The backends in "gloo" or "cpu:gloo,cuda:nccl"."""
    text = str(c10d.BackendConfig(backend) if backend == "undefined" else backend)
    return sorted({part.rpartition(":")[2] for part in text.lower().split(",")})
