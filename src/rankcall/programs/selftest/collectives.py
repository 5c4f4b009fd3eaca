"""Each common collective with every element verified, and the bandwidth sweep."""

from __future__ import annotations

import time
from typing import Callable

import torch
import torch.distributed as dist

from .bench import Bench, Skipped

ELEMENTS = 1 << 17  # Half a megabyte: many packets, and soon done on a slow link.
LARGEST = {"cpu": 16 << 20, "cuda": 256 << 20}
LONGEST_POINT = 0.25  # Seconds; the sweep ends at the first size that takes longer.


def _piece(bench: Bench) -> int:
    """A rank's share, of an odd length so that no transfer is neatly aligned."""
    return max(ELEMENTS // bench.world, 1024) | 1


def _summand(bench: Bench, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's part and the exact sum, which no rank needs the others' parts to work out."""
    base = torch.remainder(bench.payload(count, count), 2**30 // bench.world)
    return base + bench.rank, base * bench.world + bench.world * (bench.world - 1) // 2


def _from_each(bench: Bench, target: int = 0) -> list[torch.Tensor]:
    return [bench.payload(source * bench.world + target, _piece(bench)) for source in range(bench.world)]


def _to_each(bench: Bench, source: int) -> list[torch.Tensor]:
    return [bench.payload(source * bench.world + target, _piece(bench)) for target in range(bench.world)]


def broadcast(bench: Bench) -> None:
    for source in sorted({0, bench.world - 1}):
        sent = bench.payload(source, ELEMENTS + 1)
        got = sent.clone() if bench.rank == source else bench.blank(len(sent))
        dist.broadcast(got, source)
        bench.verify(got, sent)


def all_reduce(bench: Bench) -> None:
    own, total = _summand(bench, ELEMENTS + 1)
    dist.all_reduce(own)
    bench.verify(own, total)


def reduce(bench: Bench) -> None:
    own, total = _summand(bench, ELEMENTS + 1)
    dist.reduce(own, 0)
    if bench.rank == 0:
        bench.verify(own, total)


def all_gather(bench: Bench) -> None:
    sent = _from_each(bench)
    got = [bench.blank(len(piece)) for piece in sent]
    dist.all_gather(got, sent[bench.rank])
    bench.verify(torch.stack(got), torch.stack(sent))


def gather(bench: Bench) -> None:
    sent = _from_each(bench)
    got = [bench.blank(len(piece)) for piece in sent] if bench.rank == 0 else None
    dist.gather(sent[bench.rank], got, 0)
    if got:
        bench.verify(torch.stack(got), torch.stack(sent))


def scatter(bench: Bench) -> None:
    sent, got = _to_each(bench, 0), bench.blank(_piece(bench))
    dist.scatter(got, sent if bench.rank == 0 else None, 0)
    bench.verify(got, sent[bench.rank])


def reduce_scatter(bench: Bench) -> None:
    own, total = _summand(bench, _piece(bench) * bench.world)
    got = bench.blank(_piece(bench))
    dist.reduce_scatter(got, list(own.chunk(bench.world)))
    bench.verify(got, total.chunk(bench.world)[bench.rank])


def all_to_all(bench: Bench) -> None:
    got = bench.blank(_piece(bench) * bench.world)
    dist.all_to_all_single(got, torch.cat(_to_each(bench, bench.rank)))
    bench.verify(got, torch.cat(_from_each(bench, bench.rank)))


def barrier(bench: Bench) -> None:
    dist.barrier(device_ids=[bench.device.index] if bench.backend == "nccl" else None)


def send_recv(bench: Bench) -> None:
    if bench.world == 1:
        raise Skipped("there is only one rank")
    before, after = (bench.rank - 1) % bench.world, (bench.rank + 1) % bench.world
    sent, got = bench.payload(bench.rank, ELEMENTS + 1), bench.blank(ELEMENTS + 1)
    for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, sent, after), dist.P2POp(dist.irecv, got, before)]):
        work.wait()
    bench.verify(got, bench.payload(before, len(got)))


def random_state(bench: Bench) -> None:
    """What a shuffling loader does at each epoch."""
    first, own = torch.Generator().manual_seed(0), torch.Generator().manual_seed(bench.rank)
    state = own.get_state().to(bench.device)
    dist.broadcast(state, 0)
    bench.verify(state.cpu(), first.get_state())
    own.set_state(state.cpu())
    bench.verify(torch.rand(1000, generator=own), torch.rand(1000, generator=first))


def _stage(run: Callable[[Bench], None]) -> Callable[[Bench], str]:
    def stage(bench: Bench) -> str:
        try:
            run(bench)
        except RuntimeError as error:
            if bench.backend == "gloo" and "does not support" in str(error):
                raise Skipped(f"Gloo lacks it in torch {torch.__version__}") from None
            raise
        bench.barrier()  # No rank passes a stage that another is still in.
        return ""

    return stage


_PLAIN = (broadcast, all_reduce, reduce, all_gather, gather, scatter, reduce_scatter, all_to_all, barrier)
STAGES = {
    **{run.__name__: _stage(run) for run in _PLAIN},
    "send/recv": _stage(send_recv),
    "random state": _stage(random_state),
}


def sweep(bench: Bench) -> str:
    if bench.world == 1:
        raise Skipped("there is only one rank")
    size = 4
    while size <= LARGEST[bench.device.type]:
        own, total = _summand(bench, size // 4)
        first = _slowest(bench, own, 1)
        bench.verify(own, total)
        # nccl-tests times float32 sums, and gives the mean.
        zeros = torch.zeros(size // 4, device=bench.device)
        seconds = _slowest(bench, zeros, max(1, min(20, int(0.02 / first))))
        bench.tell(point=[size, seconds])
        if seconds > LONGEST_POINT:
            break
        size *= 4
    return "all_reduce"


def _slowest(bench: Bench, tensor: torch.Tensor, repeats: int) -> float:
    bench.barrier()
    began = time.perf_counter()
    for _ in range(repeats):
        dist.all_reduce(tensor)
    bench.settle()
    seconds = torch.tensor([(time.perf_counter() - began) / repeats], device=bench.device)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)
