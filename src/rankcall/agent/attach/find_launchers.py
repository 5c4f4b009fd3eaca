"""Finds each torchrun that is still waiting for the other nodes, and reads where it expects to meet them."""

import os
import socket
import time
from collections.abc import Iterator, Mapping, Sequence

from msgspec import structs

from rankcall.agent.attach.find_ranks import SPY_TIMEOUT, Python, torchrun_arguments
from rankcall.agent.rendezvous.node_info import digest
from rankcall.collect.network.connections import connections
from rankcall.collect.process import processes
from rankcall.collect.process.stacks import spy
from rankcall.config.errors import NeedsOriginal
from rankcall.config.flags import dialects
from rankcall.config.resolve.job import Job
from rankcall.config.resolve.rank_count import Count
from rankcall.config.resolve.rendezvous import build_shape
from rankcall.config.resolve.strategy import Strategy
from rankcall.config.settings import Given
from rankcall.config.sources.command_line import read_flags
from rankcall.model import secrets
from rankcall.model.attach import WaitingLauncher
from rankcall.model.finding import Refusal
from rankcall.model.rendezvous import NodeInfo
from rankcall.model.request import Shape
from rankcall.model.setting import Setting

DROPPED_AFTER = 2  # Timeouts of a connection's first packet: three seconds.


def find_launchers(known: Mapping[int, Python], children: Mapping[int, Sequence[int]]) -> Iterator[WaitingLauncher]:
    for process in known.values():
        arguments = torchrun_arguments(process)
        if arguments is None or children.get(process.pid) or not _is_waiting(process.pid):
            continue
        if launcher := _read(process, arguments):
            yield secrets.redact_all(launcher, {**process.environ, **secrets.secret_arguments(arguments)})


def _is_waiting(pid: int) -> bool:
    """It also has no ranks while it starts, and after they have ended."""
    if stack := spy(pid, SPY_TIMEOUT):
        return any(frame.function == "_rendezvous" for frame in stack)
    before = processes.usage(pid, time.monotonic())
    time.sleep(1)
    after = processes.usage(pid, time.monotonic())
    return after is not None and processes.activity(before, after) == "idle"


def _read(process: Python, arguments: Sequence[str]) -> WaitingLauncher | None:
    rows = dialects.rows(dialects.TORCHRUN)
    given = Given(rows)
    try:
        program = read_flags(arguments, dialects.TORCHRUN, given, "torchrun", abbreviations=True)
        given.add_variables("PET_", rows, process.environ)
    except Refusal:  # A flag of a torchrun that is newer than this rankcall.
        return None
    node = NodeInfo(
        nonce="", host=socket.gethostname(), shape=Shape(), command=digest(*secrets.redact_arguments(program))
    )
    launcher = WaitingLauncher(name=f"the script {os.path.basename(''.join(program[:1]))}", pid=process.pid, node=node)
    if isinstance(given["nodes"], tuple):  # An elastic job starts with its least number of nodes.
        given.put("nodes", Setting(given["nodes"][0], given.setting("nodes").origin))
    try:
        job = Job("torchrun", given, process.environ, None, Strategy(), lambda: 1)
        shape = build_shape(job, Count(Setting(1), job.strategy))
    except NeedsOriginal:  # Its nodes meet elsewhere, as through etcd.
        return None
    except Refusal as refusal:
        return structs.replace(launcher, fault=refusal.finding)
    return (
        _with_link(structs.replace(launcher, node=structs.replace(node, shape=shape)))
        if shape.nodes.value > 1
        else None
    )


def _with_link(launcher: WaitingLauncher) -> WaitingLauncher:
    shape = launcher.node.shape
    try:
        addresses = sorted({str(found[4][0]) for found in socket.getaddrinfo(shape.main_address.value, None)})
    except (OSError, UnicodeError):
        return structs.replace(launcher, link="unresolved")
    launcher = structs.replace(launcher, main_addresses=addresses)
    for each in connections(launcher.pid):
        if each.port == shape.main_port.value and (not each.connecting or each.resent >= DROPPED_AFTER):
            return structs.replace(launcher, link="dropped" if each.connecting else "connected")
    return launcher
