"""Transfers between two ranks at a time. The orders list rounds of pairs that share no link."""

from __future__ import annotations

import os
import signal
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

from .context import Context, Skipped

SIZES = {"cpu": (1 << 16, 1 << 18, 1 << 20, 1 << 22), "cuda": (1 << 16, 1 << 20, 1 << 23, 1 << 26)}
REPEATS = 5  # The best counts: a busy host makes some transfers slow, a slow link makes all of them so.
MAX_TRANSFER_TIME = 0.1  # Seconds; no larger size follows one that takes longer.


def in_one_group(context: Context) -> str:
    if context.world == 1:
        raise Skipped("there is only one rank")
    for pairs in context.orders["rounds"]:
        context.tell()
        for pair in pairs:
            if context.rank in pair:
                _both_ways(context, pair, sum(pair) - context.rank)
        context.barrier()
    return ""


def each_alone(context: Context) -> str:
    """Gives each pair a group of its own, in child processes, so that a pair that hangs or crashes harms no other."""
    for number, pairs in enumerate(context.orders["rounds"]):
        context.tell()
        _in_child(context, number, None)
        for pair in pairs:
            if context.rank in pair and not _in_child(context, number, pair):
                context.tell(broken=pair)
    _in_child(context, -1, None)
    return ""


def _in_child(context: Context, number: int, pair: list[int] | None) -> bool:
    """With no pair, waits for all ranks. This process never touches CUDA or a socket, so it is safe to fork."""
    timeout = context.orders["pair_timeout"]
    child = os.fork()
    if child:
        return os.waitpid(child, 0)[1] == 0
    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        store = open_store(f"round {number}", 10 * timeout)
        if pair is None:
            meet(store, context.world)
        else:
            signal.alarm(round(timeout))  # Its default action ends a process even inside a library.
            context.take_device()
            own = pair.index(context.rank)
            dist.init_process_group(context.backend, store=PrefixStore(str(pair), store), rank=own, world_size=2)
            _both_ways(context, pair, 1 - own)
            context.barrier()
        os._exit(0)
    finally:
        os._exit(1)


def open_store(name: str, timeout: float) -> Any:
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = TCPStore(address, port, is_master=False, timeout=timedelta(seconds=timeout), wait_for_workers=False)
    return PrefixStore(name, store)


def meet(store: Any, world: int) -> None:
    if store.add("arrived", 1) == world:
        store.set("all", "here")
    store.wait(["all"])


def _both_ways(context: Context, pair: list[int], other: int) -> None:
    """`other` is the partner's rank in the default group."""
    for source, target in (pair, pair[::-1]):
        if context.rank == source:
            context.tell(sent_to=target, bandwidth=_send(context, other))
        else:
            _receive(context, other, source)


def _send(context: Context, other: int) -> float:
    best, reply = 0.0, context.blank(1)
    for size in SIZES[context.device.type]:
        sent, times = context.payload(size, size // 4), []
        for _ in range(REPEATS):
            dist.recv(reply, other)  # The receiver has finished comparing.
            context.settle()
            began = time.perf_counter()
            dist.send(sent, other)
            dist.recv(reply, other)
            context.settle()
            times.append(time.perf_counter() - began)
            is_enough = len(times) > 1 and min(times) > MAX_TRANSFER_TIME
            dist.send(context.blank(1) + int(is_enough), other)
            if is_enough:
                break
        # A throttle lets a first burst through, so only the largest size counts, and of a slow one the last try.
        best = size / (times[-1] if is_enough else min(times))
        if is_enough:
            break
    return best


def _receive(context: Context, other: int, source: int) -> None:
    flag, damaged = context.blank(1), False
    for size in SIZES[context.device.type]:
        expected = context.payload(size, size // 4)
        for _ in range(REPEATS):
            got = context.blank(size // 4)
            dist.send(flag, other)
            dist.recv(got, other)
            dist.send(flag, other)
            if not damaged and not torch.equal(got, expected):
                damaged = True
                context.tell(damaged=[source, context.rank])
            dist.recv(flag, other)
            if int(flag):
                return
