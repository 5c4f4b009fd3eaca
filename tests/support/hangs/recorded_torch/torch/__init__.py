"""Stands for a CUDA build of torch: the few names that the probe uses, with a recorder that gives back a recording."""

import pickle
from types import SimpleNamespace

from torch import distributed

__version__ = "2.11.0"
version = SimpleNamespace(hip=None)
recording = {"entries": [], "pg_status": {}}
dumps = []  # Whether each dump was asked for with its entries.


def _dump_nccl_trace(entries, frames, only_unfinished):
    dumps.append(entries)
    chosen = [one for one in recording["entries"] if not (only_unfinished and one["state"] == "completed")]
    return pickle.dumps({**recording, "entries": chosen} if entries else {"pg_status": recording["pg_status"]})


class CUDAGraph:
    def capture_begin(self):
        pass

    def capture_end(self):
        pass


class Graph:
    def capture_begin(self):
        pass

    def capture_end(self):
        pass


def set_num_threads(count):
    pass


nn = SimpleNamespace(parallel=SimpleNamespace(DistributedDataParallel=None))
accelerator = SimpleNamespace(Graph=Graph)
cuda = SimpleNamespace(CUDAGraph=CUDAGraph)
_C = SimpleNamespace(_distributed_c10d=SimpleNamespace(_dump_nccl_trace=_dump_nccl_trace))
__all__ = ["distributed"]
