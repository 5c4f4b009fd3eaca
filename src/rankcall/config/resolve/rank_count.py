"""How many ranks this node starts."""

from msgspec import Struct, structs

from rankcall.config.errors import conflict, ignored, invalid, tolerated
from rankcall.config.resolve.job import Job
from rankcall.config.resolve.strategy import Strategy
from rankcall.config.settings import Given, derived
from rankcall.config.sources import hardware
from rankcall.model.request import MAX_RANKS_PER_NODE
from rankcall.model.setting import Origin, Setting
from rankcall.model.words import counted


class Count(Struct, frozen=True):
    ranks: Setting[int]
    strategy: Strategy  # With "unstated" settled. "single" is Accelerate's one process without rank variables.
    world: Setting[int] | None = None


def count_ranks(job: Job) -> Count:
    given, strategy, nodes = job.given, job.strategy, job.given.setting("nodes")
    if ranks := given.find("ranks"):
        ranks = ranks if isinstance(ranks.value, int) else _counted(job, ranks)
        if (world := given.commanded("world")) and world.value != ranks.value * nodes.value:
            summary = f"{world.origin} is {world.value}, but {ranks} on each of {counted(nodes.value, 'node')}"
            raise conflict(f"{summary} makes {ranks.value * nodes.value}", "Keep one of the two counts.")
        return Count(ranks, structs.replace(strategy, kind="unstated") if strategy.kind == "single" else strategy)
    if job.dialect == "torchrun":
        return Count(Setting(1), strategy)
    if job.dialect == "deepspeed":
        return Count(_one_per_gpu(job), strategy)
    return _as_accelerate(job, nodes)


def _as_accelerate(job: Job, nodes: Setting[int]) -> Count:
    given, strategy = job.given, job.strategy
    single = Count(Setting(1), structs.replace(strategy, kind="single"))
    world = given.find("world")
    if strategy.kind == "single" and not strategy.cpu and (nodes.value == 1 or job.dialect == "accelerate"):
        if unheeded := next((count for count in (world, nodes) if count and count.value > 1), None):
            summary = f"{unheeded.origin} is {unheeded.value}, but one process runs, as under Accelerate"
            fix = "Pass --multi_gpu or --cpu, or change distributed_type."
            given.warn(ignored(summary, fix, f"{strategy.origin} says that the job is not distributed."))
        return single
    ranks = share_out(given, world, nodes) if world else _unstated_count(job, nodes)
    total = ranks.value * nodes.value
    if total == 1 and (strategy.kind in ("single", "unstated") or (strategy.cpu and strategy.kind == "ddp")):
        return Count(ranks, single.strategy)
    if strategy.kind == "unstated" and not strategy.cpu:
        if (devices := job.count_devices()) == 1 and nodes.value == 1:
            summary = f"{ranks.origin} is {total}, but this host has one GPU: one process runs, as under Accelerate"
            given.warn(ignored(summary, "Pass --cpu to run that many ranks on CPUs."))
            return single
        strategy = structs.replace(strategy, cpu=devices == 0)
    kind = "ddp" if strategy.kind in ("single", "unstated") else strategy.kind
    return Count(ranks, structs.replace(strategy, kind=kind), Setting(total, world.origin) if world else None)


def _unstated_count(job: Job, nodes: Setting[int]) -> Setting[int]:
    if job.strategy.cpu:
        return Setting(1)
    ranks = _one_per_gpu(job)
    if job.dialect == "accelerate" and not job.config and nodes.value > 1:
        # Accelerate takes this node's GPUs for the whole job's num_processes.
        return derived(max(ranks.value // nodes.value, 1), "the number of GPUs, divided by num_machines")
    return ranks


def _one_per_gpu(job: Job) -> Setting[int]:
    if listed := job.given.find("gpu_ids"):
        return Setting(len(listed.value.split(",")), listed.origin)
    devices = job.count_devices()
    return derived(devices, "the number of GPUs") if devices else derived(1, "no GPU was found")


def _counted(job: Job, ranks: Setting[str]) -> Setting[int]:
    """torchrun's `auto`, `cpu` and `gpu`."""
    devices = 0 if ranks.value == "cpu" else job.count_devices()
    if not devices and ranks.value not in ("cpu", "auto"):
        fix = "Check the driver and CUDA_VISIBLE_DEVICES, or give a number."
        raise invalid(f"{ranks.origin} is {ranks.value}, but this host shows no such device", fix)
    return derived(devices or hardware.usable_cpus(), f"{ranks.origin} {ranks.value}")


def share_out(given: Given, world: Setting[int], nodes: Setting[int]) -> Setting[int]:
    """One node's part of a total."""
    ranks, left = divmod(world.value, nodes.value)
    stated = f"{world.origin} is {world.value}"
    fix = f"It is the total over all nodes: make it a multiple of {nodes.value}, such as {(ranks + 1) * nodes.value}."
    if not ranks:
        raise conflict(f"{stated}, fewer than the number of nodes, {nodes}", fix)
    if ranks > MAX_RANKS_PER_NODE:
        raise invalid(f"{stated}, above the limit of {MAX_RANKS_PER_NODE} ranks on a node", "Ask for fewer.")
    if left:
        summary = f"{stated}, which does not divide among {nodes} nodes: {world.value - left} ranks run"
        given.warn(tolerated(conflict(summary, fix)))
    if nodes.value == 1:
        return world
    return Setting(ranks, Origin("derived", f"{world.origin}, shared among {nodes.value} nodes"))
