"""Samples the stacks, the use of CPU and the connections of the ranks on this host."""

import itertools
import os
import shutil
import socket
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil
from msgspec import structs

from rankcall.agent.attach.find_launchers import find_launchers
from rankcall.agent.attach.find_ranks import SPY_TIMEOUT, Rank, find_ranks, pythons
from rankcall.agent.idle_meter import IdleMeter
from rankcall.agent.monitor.redact import Redactor
from rankcall.collect.network import interfaces, ports
from rankcall.collect.network.connections import connections
from rankcall.collect.process import nccl_ras, processes
from rankcall.collect.process.stacks import spy
from rankcall.model.attach import SampledHost, SampledJob, Unanswered
from rankcall.model.calls import Frame
from rankcall.model.ranks import Helper, RankView

SAMPLES = 3
GAP = 1.0  # Seconds between two samples.
MAX_HELPERS = 4  # Of one rank.
UNANSWERED_AFTER = 3  # Tries in a row: a second and a half for data, and seven for a new connection.


class _Samples(NamedTuple):
    stacks: list[list[Frame]]  # Those that could be read.
    bytes: list[int]  # Read and written so far, at each sample.
    unanswered: dict[str, Unanswered]  # By address.


def sample_host(below: int | None, slurm_job: str = "") -> SampledHost:
    """The jobs below a process, or else all of this user's; root's are everyone's."""
    children = processes.children_by_parent()
    known = pythons([below, *processes.descendants(below, children)] if below else psutil.pids(), slurm_job)
    jobs: dict[tuple[str, int], list[Rank]] = {}
    for rank in find_ranks(known):
        jobs.setdefault((rank.job, rank.starter if rank.numbered_here else 0), []).append(rank)
    with ThreadPoolExecutor() as pool:
        sampled = pool.map(lambda ranks: _sample_job(ranks, children), jobs.values())
        launchers = list(find_launchers(known, children))
    return SampledHost(host=socket.gethostname(), addresses=ports.own_addresses(), jobs=[*sampled], launchers=launchers)


def _sample_job(ranks: Sequence[Rank], children: Mapping[int, Sequence[int]]) -> SampledJob:
    host, meter, redactor = socket.gethostname(), IdleMeter(), Redactor()
    pids, began = {rank.number: rank.process.pid for rank in ranks}, time.monotonic()
    # Under Lightning, rank 0's children include the other ranks.
    helping = {parent: [pid for pid in each if pid not in pids.values()] for parent, each in children.items()}
    families = {pid: processes.descendants(pid, helping)[:MAX_HELPERS] for pid in pids.values()}
    before = {pid: processes.usage(pid, began) for root, family in families.items() for pid in [root, *family]}
    meter.sample(pids, began)
    with ThreadPoolExecutor(2 * len(ranks) + 1) as pool:
        ras = pool.submit(nccl_ras.complaints, set(pids.values()), ranks[0].process.environ)
        of_helpers = {pid: pool.submit(spy, pid, SPY_TIMEOUT) for family in families.values() for pid in family}
        samples = list(pool.map(_sample_rank, ranks))
        now = time.monotonic()
        meter.sample(pids, now)
        doing = {pid: processes.activity(old, new) for pid, old in before.items() if (new := processes.usage(pid, now))}
    views = []
    # Ranks that keep a quick pace may be found at the same lines each time, but they all keep sending.
    sending = all(old < new for each in samples for old, new in itertools.pairwise(each.bytes))
    for rank, (stacks, _, _) in zip(ranks, samples, strict=True):
        unchanged = len(stacks) > 1 and all(stack == stacks[0] for stack in stacks) and not sending
        helpers = [
            Helper(pid=pid, name=processes.name(pid), activity=doing[pid], stack=of_helpers[pid].result())
            for pid in families[rank.process.pid]
            if pid in doing
        ]
        view = RankView(
            rank=rank.number,
            host=host,
            pid=rank.process.pid,
            stack=stacks[-1] if stacks else (),
            still=now - began if unchanged else 0,
            activity=doing.get(rank.process.pid, "unknown"),
            helpers=helpers,
            notes=[f"NCCL's RAS reports {line}" for line in ras.result()],
        )
        redactor.hide(rank.process.environ, rank.process.arguments)
        views.append(redactor.prepare(view, with_source=True))
    return SampledJob(
        name=ranks[0].job,
        world=ranks[0].world,
        host=host,
        launcher=ranks[0].starter or ranks[0].process.parent,
        views=views,
        numbered_here=ranks[0].numbered_here,
        idleness=meter.idleness,
        unanswered=[
            (rank.number, one) for rank, each in zip(ranks, samples, strict=True) for one in each.unanswered.values()
        ],
        has_spy=shutil.which("py-spy") is not None,
    )


def _sample_rank(rank: Rank) -> _Samples:
    """py-spy does not pause the rank, so it may catch a stack as it changes, and fail."""
    pid, samples = rank.process.pid, _Samples([], [], {})
    mtus = {endpoint.address: endpoint.mtu for endpoint in interfaces.endpoints()}
    for sample in range(SAMPLES):
        time.sleep(GAP if sample else 0)
        if stack := spy(pid, SPY_TIMEOUT):
            samples.stacks.append([_in_folder(frame, rank.process.folder) for frame in stack])
        usage = processes.usage(pid, 0)
        samples.bytes.append(usage.bytes if usage else 0)
        for own, address, port, connecting, backlog, resent in connections(pid):
            if resent >= UNANSWERED_AFTER:
                samples.unanswered[address] = Unanswered(address, port, connecting, backlog, mtus.get(own, 0))
    return samples


def _in_folder(frame: Frame, folder: str) -> Frame:
    return frame if frame.file.startswith("<") else structs.replace(frame, file=os.path.join(folder, frame.file))
