"""A scheduler's account of the job, and how it is weighed against flags and the config file.

A flag beats the scheduler, which beats the file. Under an original launcher's name the scheduler only supplies the
node rank and main address of a job that is declared to have several nodes; rankcall's own commands grow to fit.
"""

import zlib
from collections.abc import Callable, Sequence

from msgspec import Struct

from rankcall.config.errors import conflict, ignored
from rankcall.config.settings import Given, derived
from rankcall.model.finding import Finding
from rankcall.model.request import Share, UnderSrun
from rankcall.model.setting import Setting
from rankcall.model.words import counted

PORTS = range(20000, 29000)  # Below torch's usual ports and the kernel's ephemeral ones.

Start = UnderSrun | Setting[Sequence[str]]  # With srun, or over ssh on these hosts.


class Allocation(Struct, frozen=True, kw_only=True):
    """Each launcher that the scheduler started is a node of the job, even where several share a host."""

    scheduler: str
    launchers: Setting[int] | None  # None: the scheduler does not say.
    node_rank: Setting[int] | None  # None: nothing else was started, as in a batch script.
    main_address: Callable[[], Setting[str] | None]  # Asked only when needed, as it may take a moment.
    main_port: Setting[int] | None = None
    ranks: Setting[int | str] | None = None
    job_id: Setting[str] | None = None
    hosts: Setting[int] | None = None  # Where it differs from `launchers`.
    host_rank: Setting[int] | None = None
    share: Share | None = None
    start: Callable[[int], Start] | None = None  # In a batch script: how this many nodes are started.
    starter: str = ""  # What a user puts in front of a command to have it run on each of those nodes.
    is_mpi: bool = False
    nodes_or_ranks: Setting[int] | None = None  # A size that the platform gives without saying which it counts.
    left_out: Finding | None = None  # A warning for a job that does not use all that the scheduler gave it.

    def spans(self, nodes: int) -> bool:
        """Whether the scheduler started the launchers of a job of this size."""
        return self.node_rank is not None and (self.launchers is None or self.launchers.value == nodes)


def size_unknown(source: str) -> Finding:
    summary = f"{source} does not say on how many nodes this command runs, so this node trains alone"
    return ignored(summary, "Pass --num_machines with the number of nodes. If each is to train alone, make it 1.")


def follow(allocation: Allocation | None, given: Given, *, own_command: bool) -> tuple[Share | None, Start | None]:
    """Puts the scheduler's values into `given`, where they apply."""
    if allocation is None or given["standalone"]:
        return None, None
    if own_command and allocation.left_out and given["nodes"] == 1 and not given.commanded("nodes"):
        given.warn(allocation.left_out)
    if own_command and _may_grow(allocation, given):
        return _grow(allocation, given)
    nodes = given.setting("nodes")
    if nodes.value > 1 and allocation.spans(nodes.value):
        _join(allocation, given, allocation.node_rank)
    elif nodes.value > 1 and allocation.hosts and allocation.hosts.value == nodes.value:
        if allocation.share and allocation.share.index and not given.commanded("node_rank"):
            summary = (
                f"{allocation.scheduler} started {allocation.share.count} launchers on this host, for {nodes} nodes"
            )
            raise conflict(summary, "Start one on each node (--ntasks-per-node=1), or use rankcall launch.")
        _join(allocation, given, allocation.host_rank)
    elif nodes.value > 1 and not (given.find("main_address") or given["rdzv_endpoint"] or given.commanded("node_rank")):
        _refuse_size(allocation, nodes)
    return None, None


def _may_grow(allocation: Allocation, given: Given) -> bool:
    """False where the user has placed this node by hand, so that the command works today as it is."""
    if allocation.launchers is None or allocation.launchers.value == 1:
        return False
    nodes = given.commanded("nodes")
    if given.commanded("node_rank") or given["rdzv_endpoint"]:
        return not nodes and allocation.start is None and allocation.share is None
    if nodes is None:
        return True
    if allocation.start:
        return bool(1 < nodes.value <= allocation.launchers.value)
    return nodes.value > 1 and nodes.value in (allocation.launchers.value, allocation.hosts and allocation.hosts.value)


def _grow(allocation: Allocation, given: Given) -> tuple[Share | None, Start | None]:
    assert allocation.launchers is not None
    nodes = (given.commanded("nodes") if allocation.start else None) or allocation.launchers
    if (world := given.commanded("world")) and world.value % nodes.value:
        summary = f"{world.origin} is {world.value}, which does not divide among {allocation.scheduler}'s {nodes}"
        fix = f"Make it a multiple of {nodes.value}, leave it out, or pass --num_machines 1 to stay on this node."
        raise conflict(summary, fix)
    resize(given, nodes)
    _join(allocation, given, allocation.node_rank or Setting(0))
    given.supply("main_port", allocation.main_port)
    if not given.find("main_port") and allocation.job_id:  # Jobs that share a host must not share a port.
        given.put("main_port", derived(PORTS[zlib.crc32(allocation.job_id.value.encode()) % len(PORTS)], "the job id"))
    if allocation.share:
        _one_rank_each(allocation, allocation.share, given)
    elif not world:
        given.supply("ranks", allocation.ranks)
    return allocation.share, allocation.start(nodes.value) if allocation.start else None


def _one_rank_each(allocation: Allocation, share: Share, given: Given) -> None:
    for key, fitting in (("ranks", share.count), ("world", given["nodes"])):
        if (count := given.commanded(key)) and count.value not in (fitting, "auto", "gpu"):
            summary = (
                f"{count.origin} is {count.value}, but {allocation.scheduler} started {fitting} tasks, a rank each"
            )
            raise conflict(summary, "Leave the flag out, or start one task on each node.")
    given.put("world", None)
    given.put("ranks", derived(1, f"one for each of {allocation.scheduler}'s tasks"))


def _join(allocation: Allocation, given: Given, node_rank: Setting[int] | None) -> None:
    by_hand = given.commanded("node_rank")
    given.supply("node_rank", node_rank)
    if by_hand and node_rank and by_hand.value != node_rank.value and given.find("main_address"):
        return  # The user numbers the nodes in another order, so the scheduler's first is not the main one.
    if not (given.commanded("main_address") or given["rdzv_endpoint"]):
        given.supply("main_address", allocation.main_address())
        if not given.find("main_port"):
            given.put("main_port", allocation.main_port)
    if not by_hand and not given["rdzv_id"]:
        given.supply("job_id", allocation.job_id)


def _refuse_size(allocation: Allocation, nodes: Setting[int]) -> None:
    if allocation.launchers is None:
        return
    hosts = allocation.hosts or allocation.launchers
    summary = f"{nodes.origin} asks for {nodes.value} nodes, but {allocation.scheduler}"
    if allocation.start and nodes.value <= hosts.value:
        raise conflict(
            f"{summary} runs this command on one only",
            f"Put {allocation.starter} in front of it, or use rankcall launch.",
        )
    fix = "Ask both for the same number, or give the main address and this node's rank yourself."
    raise conflict(f"{summary} gave this command {counted(hosts.value, 'node')} ({hosts.origin})", fix)


def resize(given: Given, nodes: Setting[int]) -> None:
    """Sets the node count. A config file's total then stands for the same number of ranks on each node."""
    world, before = given.find("world"), given.setting("nodes")
    if world and world.origin.kind == "file" and not given.commanded("nodes") and before.value != nodes.value:
        each = max(world.value // before.value, 1)
        given.put("world", derived(each * nodes.value, f"{each} on each node, from {world.origin}"))
    given.put("nodes", nodes)
