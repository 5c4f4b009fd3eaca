"""Each common collective with every element verified, and the bandwidth sweep."""

from __future__ import annotations

import time
from typing import Callable

import torch
import torch.distributed as dist

from .context import Context, Skipped

ELEMENTS = 1 << 17  # Half a megabyte: many packets, and soon done on a slow link.
LARGEST = {"cpu": 16 << 20, "cuda": 256 << 20}
MAX_POINT_TIME = 0.25  # Seconds; the sweep ends at the first size that takes longer.


def _piece(context: Context) -> int:
    """A rank's share, of an odd length so that no transfer is neatly aligned."""
    return max(ELEMENTS // context.world, 1024) | 1


def _summand(context: Context, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's part and the exact sum, which no rank needs the others' parts to work out."""
    base = torch.remainder(context.payload(count, count), 2**30 // context.world)
    return base + context.rank, base * context.world + context.world * (context.world - 1) // 2


def _from_each(context: Context, target: int = 0) -> list[torch.Tensor]:
    return [context.payload(source * context.world + target, _piece(context)) for source in range(context.world)]


def _to_each(context: Context, source: int) -> list[torch.Tensor]:
    return [context.payload(source * context.world + target, _piece(context)) for target in range(context.world)]


def broadcast(context: Context) -> None:
    for source in sorted({0, context.world - 1}):
        sent = context.payload(source, ELEMENTS + 1)
        got = sent.clone() if context.rank == source else context.blank(len(sent))
        dist.broadcast(got, source)
        context.verify(got, sent)


def all_reduce(context: Context) -> None:
    own, total = _summand(context, ELEMENTS + 1)
    dist.all_reduce(own)
    context.verify(own, total)


def reduce(context: Context) -> None:
    own, total = _summand(context, ELEMENTS + 1)
    dist.reduce(own, 0)
    if context.rank == 0:
        context.verify(own, total)


def all_gather(context: Context) -> None:
    sent = _from_each(context)
    got = [context.blank(len(piece)) for piece in sent]
    dist.all_gather(got, sent[context.rank])
    context.verify(torch.stack(got), torch.stack(sent))


def gather(context: Context) -> None:
    sent = _from_each(context)
    got = [context.blank(len(piece)) for piece in sent] if context.rank == 0 else None
    dist.gather(sent[context.rank], got, 0)
    if got:
        context.verify(torch.stack(got), torch.stack(sent))


def scatter(context: Context) -> None:
    sent, got = _to_each(context, 0), context.blank(_piece(context))
    dist.scatter(got, sent if context.rank == 0 else None, 0)
    context.verify(got, sent[context.rank])


def reduce_scatter(context: Context) -> None:
    own, total = _summand(context, _piece(context) * context.world)
    got = context.blank(_piece(context))
    dist.reduce_scatter(got, list(own.chunk(context.world)))
    context.verify(got, total.chunk(context.world)[context.rank])


def all_to_all(context: Context) -> None:
    got = context.blank(_piece(context) * context.world)
    dist.all_to_all_single(got, torch.cat(_to_each(context, context.rank)))
    context.verify(got, torch.cat(_from_each(context, context.rank)))


def barrier(context: Context) -> None:
    dist.barrier(device_ids=[context.device.index] if context.backend == "nccl" else None)


def send_recv(context: Context) -> None:
    if context.world == 1:
        raise Skipped("there is only one rank")
    before, after = (context.rank - 1) % context.world, (context.rank + 1) % context.world
    sent, got = context.payload(context.rank, ELEMENTS + 1), context.blank(ELEMENTS + 1)
    for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, sent, after), dist.P2POp(dist.irecv, got, before)]):
        work.wait()
    context.verify(got, context.payload(before, len(got)))


def random_state(context: Context) -> None:
    """What a shuffling loader does at each epoch."""
    first, own = torch.Generator().manual_seed(0), torch.Generator().manual_seed(context.rank)
    state = own.get_state().to(context.device)
    dist.broadcast(state, 0)
    context.verify(state.cpu(), first.get_state())
    own.set_state(state.cpu())
    context.verify(torch.rand(1000, generator=own), torch.rand(1000, generator=first))


def _stage(run: Callable[[Context], None]) -> Callable[[Context], str]:
    def stage(context: Context) -> str:
        try:
            run(context)
        except RuntimeError as error:
            if context.backend == "gloo" and "does not support" in str(error):
                raise Skipped(f"Gloo lacks it in torch {torch.__version__}") from None
            raise
        context.barrier()  # No rank passes a stage that another is still in.
        return ""

    return stage


_PLAIN = (broadcast, all_reduce, reduce, all_gather, gather, scatter, reduce_scatter, all_to_all, barrier)
STAGES = {
    **{run.__name__: _stage(run) for run in _PLAIN},
    "send/recv": _stage(send_recv),
    "random state": _stage(random_state),
}


def sweep(context: Context) -> str:
    if context.world == 1:
        raise Skipped("there is only one rank")
    size = 4
    while size <= LARGEST[context.device.type]:
        own, total = _summand(context, size // 4)
        first = _slowest(context, own, 1)
        context.verify(own, total)
        # nccl-tests times float32 sums, and gives the mean.
        zeros = torch.zeros(size // 4, device=context.device)
        seconds = _slowest(context, zeros, max(1, min(20, int(0.02 / first))))
        context.tell(point=[size, seconds])
        if seconds > MAX_POINT_TIME:
            break
        size *= 4
    return "all_reduce"


def _slowest(context: Context, tensor: torch.Tensor, repeats: int) -> float:
    context.barrier()
    began = time.perf_counter()
    for _ in range(repeats):
        dist.all_reduce(tensor)
    context.settle()
    seconds = torch.tensor([(time.perf_counter() - began) / repeats], device=context.device)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)
