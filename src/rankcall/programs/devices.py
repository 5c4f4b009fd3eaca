"""Prints how many accelerators this interpreter's torch can use, whatever their make."""

import torch

# Not Apple's mps: it has no collectives, so it never gets a rank for each device.
KINDS = ("cuda", "xpu", "npu", "mlu", "musa", "sdaa", "hpu", "neuron")


def count() -> int:
    for kind in KINDS:
        backend = getattr(torch, kind, None)
        if backend is not None and backend.is_available():
            return int(backend.device_count())
    return 0


if __name__ == "__main__":
    print(f"\n{count()}")
