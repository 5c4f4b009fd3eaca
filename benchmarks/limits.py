"""Checks the limits of docs/limits.md: cost is linear below each, and past it the refusal is quick and clear.

    python benchmarks/limits.py [WORD]    Only the cases with WORD in their name.

Each measurement runs in a process of its own under a memory cap, and counts CPU time, so a busy machine matters little.
Exits 1 if ten times the input costs over 25 times as much, or if a refusal is slow, unclear or missing.
"""

import asyncio
import contextlib
import gzip
import io
import json
import os
import pickle
import resource
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import rankcall.logs.parse.inputs
import rankcall.logs.rules  # noqa: F401 - `explain` imports these late, which would count as its cost.
from rankcall.agent.monitor import messages as probe_messages
from rankcall.cli import explain
from rankcall.config.flags import dialects
from rankcall.config.resolve.ssh_env import read_env_file
from rankcall.config.schedulers import slurm
from rankcall.config.settings import Given, from_variable
from rankcall.config.sources.accelerate_file import add_config, find_config
from rankcall.config.sources.hostfile import read_hostfile
from rankcall.model.calls import Frame
from rankcall.model.finding import Refusal
from rankcall.model.ranks import RankView
from rankcall.model.secrets import redact
from rankcall.model.setting import Setting
from rankcall.wire import link, messages

MEMORY_CAP = 512 << 20  # Of address space, above what the process has before it reads the input.
MAX_GROWTH = 25
SLOWEST_REFUSAL = 5.0  # CPU seconds.
TIMEOUT = 60  # CPU seconds after which a measurement is killed.

Work = Callable[[], object]


def saved(content: str | bytes, name: str = "input") -> str:
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def lines(template: str, count: int) -> str:
    return "".join(template.format(n=n) + "\n" for n in range(count))


def hostfile(text: str) -> Work:
    return partial(read_hostfile, saved(text))


def env_file(text: str) -> Work:
    return partial(read_env_file, saved(text), Given([]))


def node_list(text: str) -> Work:
    return partial(from_variable, {"SLURM_JOB_NODELIST": text}, slurm.expand, "SLURM_JOB_NODELIST")


def config(text: str) -> Work:
    path = Setting(saved(f"distributed_type: MULTI_GPU\n{text}"))

    def read() -> None:
        (given := Given(dialects.rows(dialects.GROUPS["accelerate"]))).put("config_file", path)
        add_config(*find_config(given, {}), given)

    return read


def log(content: str | bytes, name: str = "job.log") -> Work:
    return partial(explain.main, [saved(content, name)])


def dump(entries: int) -> Work:
    def entry(number: int) -> dict[str, Any]:
        frames = [{"filename": "train.py", "line": line, "name": "step"} for line in range(10)]
        names = {"process_group": ("0", "default_pg"), "profiling_name": "nccl:all_reduce"}
        return {**names, "collective_seq_id": number, "retired": True, "frames": frames}

    return log(pickle.dumps({"entries": [*map(entry, range(entries))]}, 2), "trace_0")


def wire_views(ranks: int) -> Work:
    views = [RankView(rank=rank, host="node0", stack=[Frame("train.py", 3, "step")] * 48) for rank in range(ranks)]
    return partial(link.unpack, link.pack(messages.Views(1, views))[4:])


def wire_header(size: int, largest: int) -> Work:
    async def receive() -> None:
        (reader := asyncio.StreamReader()).feed_data(size.to_bytes(4, "big"))
        await link.SocketLink(reader, None, "peer").receive(largest)

    return lambda: asyncio.run(receive())


def probe_line(line: bytes) -> Work:
    def send(end: socket.socket) -> None:
        with contextlib.suppress(OSError):
            end.sendall(line + b"\n")

    def hear() -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            peer = probe_messages.Peer(ours)
            ours.setblocking(True)
            threading.Thread(target=send, args=[theirs]).start()
            if isinstance(message := next(peer.receive(), None), probe_messages.Note | None):
                raise ConnectionError(message.detail if message else "the probe is dropped")

    return hear


def redaction(piece: str) -> Callable[[int], Work]:
    return lambda size: partial(redact, piece * (size // len(piece)), {"HF_TOKEN": "not in the text"})


def long_lines(piece: str) -> Callable[[int], Work]:
    return lambda size: log((piece * (size // len(piece)) + "x\n") * 10)


def many_files(count: int) -> Work:
    for number in range(count):
        Path(f"{number}.log").touch()
    return partial(explain.main, ["."])


FRAME = {"file": "train.py", "line": 8}
EMPTY_VIEWS = link.pack(messages.Views(1, []))[4:]  # Its last byte is the length of the list.
ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(40))
TRACEBACK = (
    '[rank{n}]: Traceback (most recent call last):\n[rank{n}]:   File "t.py", line 8, in f\n[rank{n}]: KeyError: 1'
)
IN_LONG_LINES = ["a", " ", "[", "0: ", "1", "Error: ", "NCCL WARN ", "\x1b[", "A_B=", "Rank 1 ", "\r"]
IN_LONG_TEXTS = ["step 1, loss=0.5 ", "a", "://a", "token='", "--token ", "sk-", "a_"]

# Each case's usual size, and what makes its input from a size.
GROWTH: dict[str, tuple[int, Callable[[int], Work]]] = {
    "hostfile, hosts": (1000, lambda n: hostfile(lines("node{n} slots=8", n))),
    "hostfile, one line": (10_000, lambda n: hostfile("node" + " " * n + "slots=8" + " " * n + "x")),
    "env file, variables": (1000, lambda n: env_file(lines("NCCL_{n}=1", n))),
    "env file, per-host variables": (4000, lambda n: env_file(lines("SSH_{n}=1", n))),
    "node list, one range": (5000, lambda n: node_list(f"gpu[00001-{n:05}]")),
    "node list, names": (1000, lambda n: node_list(",".join(f"gpu{i}" for i in range(n)))),
    "config, keys": (100, lambda n: config("fsdp_config:\n" + lines("  key{n}: 1", n))),
    "wire, ranks in a message": (64, wire_views),
    "probe, frames": (2000, lambda n: probe_line(json.dumps({"kind": "view", "stack": [FRAME] * n}).encode())),
    "log, lines": (100_000, lambda n: log(lines("0: step {n}, loss 0.5", n))),
    "log, ranks that raise": (256, lambda n: log(lines(TRACEBACK, n))),
    **{f"log, lines of {piece!r}": (790, long_lines(piece)) for piece in IN_LONG_LINES},
    "dump, entries": (500, dump),
    **{f"redact, {piece!r}": (20_000, redaction(piece)) for piece in IN_LONG_TEXTS},
}  # fmt: skip

# Each case's input, and words that its refusal must hold.
PAST: dict[str, tuple[Callable[[], Work], str]] = {
    "hostfile, size": (lambda: partial(read_hostfile, "/dev/zero"), "limit of 4,096 KiB"),
    "hostfile, hosts": (lambda: hostfile(lines("n{n} slots=1", 100_001)), "more than 100,000 hosts"),
    "hostfile, slots": (lambda: hostfile("n slots=4097"), "0 to 4096"),
    "env file, size": (lambda: env_file("A=1\n" * 2_000_000), "limit of 4,096 KiB"),
    "node list, range": (lambda: node_list("n[1-999999999999]"), "100,000 nodes"),
    "node list, product": (lambda: node_list("n[1-99999]" * 30), "100,000 nodes"),
    "node list, long names": (lambda: node_list("n" * 100_000 + "[1-99999]"), "253 characters"),
    "config, size": (lambda: config("# comment\n" * 10_000), "limit of 64 KiB"),
    "config, nesting": (lambda: config("a: " + "[" * 60_000), "more than 16 deep"),
    "config, aliases": (lambda: config(ALIAS_BOMB), "more than 10,000 values"),
    "wire, first message": (lambda: wire_header(65_537, link.LARGEST_FIRST), "limit of 65,536"),
    "wire, message": (lambda: wire_header(2**32 - 1, link.LARGEST), "limit of 33,554,432"),
    "wire, nesting": (lambda: partial(link.unpack, b"\x81\xa1x" + b"\x91" * 10**7), "recursion"),
    "wire, false length": (lambda: partial(link.unpack, EMPTY_VIEWS[:-1] + b"\xdd\xff\xff\xff\xff"), "truncated"),
    "probe, line": (lambda: probe_line(b" " * (17 << 20)), "dropped"),
    "probe, nesting": (lambda: probe_line(b'{"x":' + b"[" * 10**6), "cannot be read"),
    "dump, gzip bomb": (lambda: log(gzip.compress(b"\x80\x02" * 2**23) * 256, "trace_0.gz"), "larger than 64 MB"),
    "dump, items": (lambda: log(b"\x80\x02" + b"}" * 5_000_001, "trace_0"), "5,000,000 items"),
    "dump, nesting": (lambda: log(b"\x80\x02" + b"(" * 10**6, "trace_0"), "more than 32 deep"),
    "dump, nesting in JSON": (lambda: log('{"pg_config": ' + "[" * 10**6, "trace_0"), "recursion"),
    "log, files": (lambda: many_files(50_001), "more than 50,000 files"),
}  # fmt: skip


def measure(name: str, size: int | None) -> tuple[float, str]:
    """CPU seconds, and the refusal if there was one."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        os.chdir(folder)
        work = GROWTH[name][1](size) if size else PAST[name][0]()
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + MEMORY_CAP,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (TIMEOUT,) * 2)
        first = timed(work)  # It also pays for imports and caches.
        if not size:
            return first
        began, calls = time.process_time(), 0
        while (spent := time.process_time() - began) < 0.1:  # The CPU clock may tick only every few milliseconds.
            timed(work)
            calls += 1
        return spent / calls, first[1]


def timed(work: Work) -> tuple[float, str]:
    began, said = time.process_time(), ""
    try:
        work()
    except Refusal as refusal:
        said = refusal.finding.summary
    except ConnectionError as error:
        said = str(error)
    return time.process_time() - began, said


def apart(name: str, size: int | None = None) -> tuple[float, str]:
    with ProcessPoolExecutor(1, get_context("fork")) as process:
        try:
            return process.submit(measure, name, size).result()
        except (MemoryError, RecursionError, BrokenExecutor) as error:
            return float("inf"), type(error).__name__


def grows_linearly(name: str) -> bool:
    size = GROWTH[name][0]
    (usual, _), (tenfold, said) = apart(name, size), apart(name, 10 * size)
    good = tenfold <= MAX_GROWTH * usual and not said
    figures = f"{size:>9,}{1000 * usual:>10.1f}{1000 * tenfold:>10.1f}{tenfold / usual:>8.1f}"
    print(f"{name:<32}{figures}  {'' if good else f'FAILED {said}'}".rstrip(), flush=True)
    return good


def is_refused(name: str) -> bool:
    seconds, said = apart(name)
    good = seconds <= SLOWEST_REFUSAL and PAST[name][1] in said
    print(f"{name:<32}{1000 * seconds:>9.1f}  {'' if good else 'FAILED '}{said[-110:]}", flush=True)
    return good


def main(word: str = "") -> int:
    print(f"{'Below the limits':<32}{'size':>9}{'ms':>10}{'ms at 10x':>10}{'ratio':>8}")
    results = [grows_linearly(name) for name in GROWTH if word in name]
    print(f"\n{f'Past them, within {MEMORY_CAP >> 20} MiB':<32}{'ms':>9}  refusal")
    results += [is_refused(name) for name in PAST if word in name]
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:2]))
