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

from .bench import Bench, Skipped

SIZES = {"cpu": (1 << 16, 1 << 18, 1 << 20, 1 << 22), "cuda": (1 << 16, 1 << 20, 1 << 23, 1 << 26)}
REPEATS = 5  # The best counts: a busy host makes some transfers slow, a slow link makes all of them so.
LONGEST_TRANSFER = 0.1  # Seconds; no larger size follows one that takes longer.


def in_one_group(bench: Bench) -> str:
    if bench.world == 1:
        raise Skipped("there is only one rank")
    for pairs in bench.orders["rounds"]:
        bench.tell()
        for pair in pairs:
            if bench.rank in pair:
                _both_ways(bench, pair, sum(pair) - bench.rank)
        bench.barrier()
    return ""


def each_alone(bench: Bench) -> str:
    """Gives each pair a group of its own, in child processes, so that a pair that hangs or crashes harms no other."""
    for number, pairs in enumerate(bench.orders["rounds"]):
        bench.tell()
        _in_child(bench, number, None)
        for pair in pairs:
            if bench.rank in pair and not _in_child(bench, number, pair):
                bench.tell(broken=pair)
    _in_child(bench, -1, None)
    return ""


def _in_child(bench: Bench, number: int, pair: list[int] | None) -> bool:
    """With no pair, waits for all ranks. This process never touches CUDA or a socket, so it is safe to fork."""
    patience = bench.orders["pair_patience"]
    child = os.fork()
    if child:
        return os.waitpid(child, 0)[1] == 0
    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        store = open_store(f"round {number}", 10 * patience)
        if pair is None:
            meet(store, bench.world)
        else:
            signal.alarm(round(patience))  # Its default action ends a process even inside a library.
            bench.take_device()
            own = pair.index(bench.rank)
            dist.init_process_group(bench.backend, store=PrefixStore(str(pair), store), rank=own, world_size=2)
            _both_ways(bench, pair, 1 - own)
            bench.barrier()
        os._exit(0)
    finally:
        os._exit(1)


def open_store(name: str, patience: float) -> Any:
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = TCPStore(address, port, is_master=False, timeout=timedelta(seconds=patience), wait_for_workers=False)
    return PrefixStore(name, store)


def meet(store: Any, world: int) -> None:
    if store.add("arrived", 1) == world:
        store.set("all", "here")
    store.wait(["all"])


def _both_ways(bench: Bench, pair: list[int], other: int) -> None:
    """`other` is the partner's rank in the default group."""
    for source, target in (pair, pair[::-1]):
        if bench.rank == source:
            bench.tell(sent_to=target, bandwidth=_send(bench, other))
        else:
            _receive(bench, other, source)


def _send(bench: Bench, other: int) -> float:
    best, reply = 0.0, bench.blank(1)
    for size in SIZES[bench.device.type]:
        sent, times = bench.payload(size, size // 4), []
        for _ in range(REPEATS):
            dist.recv(reply, other)  # The receiver has finished comparing.
            bench.settle()
            began = time.perf_counter()
            dist.send(sent, other)
            dist.recv(reply, other)
            bench.settle()
            times.append(time.perf_counter() - began)
            is_enough = len(times) > 1 and min(times) > LONGEST_TRANSFER
            dist.send(bench.blank(1) + int(is_enough), other)
            if is_enough:
                break
        # A throttle lets a first burst through, so only the largest size counts, and of a slow one the last try.
        best = size / (times[-1] if is_enough else min(times))
        if is_enough:
            break
    return best


def _receive(bench: Bench, other: int, source: int) -> None:
    flag, damaged = bench.blank(1), False
    for size in SIZES[bench.device.type]:
        expected = bench.payload(size, size // 4)
        for _ in range(REPEATS):
            got = bench.blank(size // 4)
            dist.send(flag, other)
            dist.recv(got, other)
            dist.send(flag, other)
            if not damaged and not torch.equal(got, expected):
                damaged = True
                bench.tell(damaged=[source, bench.rank])
            dist.recv(flag, other)
            if int(flag):
                return
