"""Decides which machines take part: those of a hostfile, of `--hosts` or of a scheduler, or just as declared."""

import os
from collections.abc import Sequence

from msgspec import Struct, structs

from rankcall.config.errors import conflict, exclusive, ignored, invalid, tolerated, unsupported
from rankcall.config.resolve.job import Job
from rankcall.config.resolve.rank_count import share_out
from rankcall.config.resolve.ssh_env import HostSource, forwarded_variables
from rankcall.config.schedulers import find_allocation
from rankcall.config.schedulers.allocation import Allocation, follow, resize
from rankcall.config.settings import Given, derived, parse
from rankcall.config.sources.hostfile import host_name, read_hostfile, select
from rankcall.config.sources.ssh_assignment import Assignment
from rankcall.model.request import MAX_RANKS_PER_NODE, Host, OverSsh, Share, UnderSrun
from rankcall.model.setting import Origin, Setting
from rankcall.model.words import counted

DEFAULT_HOSTFILE = "/job/hostfile"
# Slurm binds a task to its GPUs with the variable of their make: NVIDIA's, AMD's or Intel's.
_BINDING_VARIABLES = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")


class Placement(Struct, frozen=True, kw_only=True):
    deepspeed: bool = False  # Whether the original would have started the ranks with DeepSpeed's launcher.
    devices: Sequence[int] = ()  # This node's, where a filter picks them.
    share: Share | None = None
    start: OverSsh | UnderSrun | None = None


def place(job: Job, assignment: Assignment | None) -> Placement:
    """Leaves the node count, node rank and main address that follow from the placement in `job.given`."""
    given = job.given
    deepspeed = job.dialect == "deepspeed" or _accelerate_calls_deepspeed(job)
    if assignment:
        _set_place(given, assignment.host, assignment.nodes, derived(assignment.node_rank, "its place among the hosts"))
        given.put("main_address", assignment.main_address)
        given.put("main_port", assignment.main_port)
        return Placement(deepspeed=deepspeed, devices=assignment.host.devices)
    if hosts := given.find("hosts"):
        return _over_ssh(job, _named_hosts(given, hosts), hosts.origin, "hosts", deepspeed=False)
    if deepspeed or (job.dialect == "launch" and any(map(given.commanded, ("hostfile", "include", "exclude")))):
        return _from_hostfile(job, deepspeed)
    return _by_scheduler(job)


def _by_scheduler(job: Job) -> Placement:
    given, allocation = job.given, find_allocation(job.environ)
    if allocation and allocation.nodes_or_ranks and job.dialect == "launch":
        allocation = _with_node_count(job, allocation, allocation.nodes_or_ranks)
    # Under mpirun, Accelerate's one CPU process in each task joins the others through MPI's variables.
    one_each = allocation and allocation.is_mpi and allocation.spans(given["world"])
    share, start = follow(allocation, given, own_command=job.dialect == "launch" or bool(job.strategy.cpu and one_each))
    if isinstance(start, Setting):
        return _over_ssh(job, [Host(name) for name in start.value], start.origin, "scheduler", deepspeed=False)
    # A task that is bound to its own GPUs, as by --gpus-per-task=1, must have local rank 0 to find one.
    seen = [job.environ[name].count(",") + 1 for name in _BINDING_VARIABLES if job.environ.get(name)]
    bound = not job.strategy.cpu and share and any(devices < share.count for devices in seen)
    return Placement(share=None if bound else share, start=start)


def _with_node_count(job: Job, allocation: Allocation, size: Setting[int]) -> Allocation:
    """Some platforms count nodes in WORLD_SIZE, and others ranks. It is taken only where one reading is possible."""
    given = job.given
    if size.value == 1 or given["standalone"] or any(map(given.commanded, ("nodes", "node_rank", "rdzv_endpoint"))):
        return allocation
    if given["nodes"] > 1:  # A config file has the count.
        return allocation
    devices = 0 if job.strategy.cpu else job.count_devices()
    each = given["ranks"] if isinstance(given["ranks"], int) else devices or given["world"] or 1
    if each == 1 or size.value % each:
        return structs.replace(allocation, launchers=size)
    summary = f"{size.origin} is {size.value}, which may count nodes or ranks"
    unclear = conflict(summary, "Pass --num_machines with the number of nodes.")
    if size.value > each or (allocation.node_rank and allocation.node_rank.value):
        raise unclear
    given.warn(tolerated(unclear).noting(f"It is taken for this node's {each} ranks, and this node trains alone."))
    return allocation


def _accelerate_calls_deepspeed(job: Job) -> bool:
    given = job.given
    if job.strategy.kind != "deepspeed" or given["nodes"] == 1 or given["launcher"] == "standard":
        return False
    # Without a hostfile DeepSpeed's launcher would train on each node alone, so the nodes meet as under `standard`.
    return given["hostfile"] is not None


def _named_hosts(given: Given, hosts: Setting[Sequence[str]]) -> list[Host]:
    if clash := given.commanded("hostfile") or given.commanded("node_rank"):
        raise exclusive(hosts.origin, clash.origin)
    names = [parse(host_name, name, hosts.origin) for name in hosts.value]
    if len(set(names)) < len(names):
        raise invalid(f"{hosts.origin} names a host twice", "Name each host once; --nproc_per_node sets its ranks.")
    return _first(given, [Host(name) for name in names], hosts.origin)


def _first(given: Given, hosts: list[Host], source: object) -> list[Host]:
    nodes = given.commanded("nodes")
    if nodes and nodes.value > len(hosts):
        summary = f"{nodes.origin} asks for {nodes.value} nodes, but {source} gives {counted(len(hosts), 'host')}"
        raise conflict(summary, "Name more hosts, or ask for fewer.")
    return hosts[: nodes.value] if nodes else hosts


def _from_hostfile(job: Job, deepspeed: bool) -> Placement:
    given = job.given
    include, exclude = given.find("include"), given.find("exclude")
    through_accelerate = deepspeed and job.dialect != "deepspeed"
    count = None if through_accelerate else given.commanded("nodes") or given.commanded("ranks")
    if count and (chosen := include or exclude):
        raise exclusive(chosen.origin, count.origin)
    if not (path := _hostfile_path(job, must_exist=job.dialect != "deepspeed")):
        return _on_this_host(job, deepspeed)
    hosts = select(read_hostfile(path), include, exclude)
    origin = Origin("file", "the hosts", path)
    if not through_accelerate:
        hosts = _first(given, hosts, path)
    elif len(hosts) != given["nodes"]:
        summary = f"{given.setting('nodes').origin} is {given['nodes']}, but {path} gives {counted(len(hosts), 'host')}"
        given.warn(tolerated(conflict(summary, "As under Accelerate, the hostfile decides. Make the two agree.")))
    if not (include or exclude) and (ranks := _ranks_on_each(given, len(hosts), through_accelerate)):
        hosts = [Host(host.name, ranks) for host in hosts]
    if given["no_ssh"] or given["launcher"] == "nossh" or (len(hosts) == 1 and not given["force_multi"]):
        return Placement(deepspeed=deepspeed, devices=_place_this_host(job, hosts, origin).devices)
    if (launcher := given.find("launcher")) and launcher.value not in ("pdsh", "standard"):
        raise unsupported(launcher, "rankcall starts a hostfile's hosts over ssh, which is what pdsh asks for")
    return _over_ssh(job, hosts, origin, "hostfile", deepspeed=deepspeed)


def _hostfile_path(job: Job, *, must_exist: bool) -> str | None:
    if not (hostfile := job.given.find("hostfile")):
        return DEFAULT_HOSTFILE if os.path.isfile(DEFAULT_HOSTFILE) else None
    if must_exist or os.path.isfile(hostfile.value):
        return str(hostfile.value)
    summary = f"there is no hostfile at {hostfile}, so the job runs on this host alone, as under DeepSpeed"
    job.given.warn(ignored(summary, "Check the path, or leave the flag out."))
    return None


def _ranks_on_each(given: Given, hosts: int, through_accelerate: bool) -> Setting[int] | None:
    """The count that takes the place of the hostfile's slots."""
    if (ranks := given.find("ranks")) and isinstance(ranks.value, int):
        return ranks
    if world := given.find("world") if through_accelerate else given.commanded("world"):
        return share_out(given, world, given.setting("nodes") if through_accelerate else derived(hosts, "the hosts"))
    return None


def _on_this_host(job: Job, deepspeed: bool) -> Placement:
    """DeepSpeed without a hostfile."""
    given = job.given
    if (nodes := given.commanded("nodes")) and nodes.value > 1:
        summary = f"{nodes.origin} asks for {nodes.value} nodes, but there is no hostfile"
        raise conflict(summary, "Pass --hostfile FILE, with a line `HOST slots=N` for each host.")
    include, exclude = given.find("include"), given.find("exclude")
    host = Host("localhost", given.find("ranks"))
    if include or exclude:
        # Slots that are named outright need no count; preflight compares them with the GPUs.
        slots = MAX_RANKS_PER_NODE if include and ":" in include.value else max(job.count_devices(), 1)
        (host,) = select({"localhost": derived(slots, "the number of GPUs")}, include, exclude)
    _set_place(given, host, Setting(1), Setting(0))
    given.put("main_address", None)
    return Placement(deepspeed=deepspeed, devices=host.devices)


def _place_this_host(job: Job, hosts: Sequence[Host], origin: Origin) -> Host:
    """Without ssh, each host runs the command itself."""
    given, node_rank = job.given, Setting(0)
    if len(hosts) > 1:
        allocation = find_allocation(job.environ)
        if allocation and allocation.spans(len(hosts)):
            given.supply("node_rank", allocation.node_rank)
        node_rank = given.setting("node_rank")
        if not node_rank.given or node_rank.value >= len(hosts):
            fix = f"Pass this host's place in the file, from 0 to {len(hosts) - 1}, as --node_rank."
            stated = f"the node rank is {node_rank}" if node_rank.given else "no node rank is given"
            raise conflict(f"{origin.file} gives {len(hosts)} hosts to start by hand, but {stated}", fix)
        if not given.find("main_address"):
            given.put("main_address", Setting(hosts[0].address, origin))
    _set_place(given, hosts[node_rank.value], Setting(len(hosts), origin), node_rank)
    return hosts[node_rank.value]


def _set_place(given: Given, host: Host, nodes: Setting[int], node_rank: Setting[int]) -> None:
    resize(given, nodes)
    given.put("node_rank", node_rank)
    for key in ("rdzv_backend", "rdzv_endpoint", "standalone"):
        given.put(key, None)
    if host.ranks:
        given.put("ranks", host.ranks)
        given.put("world", None)


def _over_ssh(job: Job, hosts: Sequence[Host], origin: Origin, source: HostSource, *, deepspeed: bool) -> Placement:
    given = job.given
    # A config file's address belongs to its own hostfile, and not to hosts that a flag names.
    address = given.find("main_address") if deepspeed else given.commanded("main_address")
    forwarded = forwarded_variables(job, source)
    start = OverSsh(
        hosts=hosts,
        main_address=address,
        ssh_port=given["ssh_port"],
        setup_script=given["venv_script"],
        variables=forwarded.variables,
        expanded=forwarded.expanded,
        config=(job.config.path, job.config.text) if job.config else None,
    )
    _set_place(given, hosts[0], Setting(len(hosts), origin), Setting(0))
    given.put("main_address", address or Setting(hosts[0].address, origin))
    return Placement(deepspeed=deepspeed, devices=hosts[0].devices, start=start)
