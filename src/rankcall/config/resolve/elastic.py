"""`--nnodes MIN:MAX`: membership that changes is torchelastic's job, so the real torchrun runs under `watch`."""

from msgspec import structs

from rankcall.config.errors import conflict
from rankcall.config.flags import dialects
from rankcall.config.resolve.hosts import Placement
from rankcall.config.resolve.job import Job
from rankcall.config.resolve.node_env import build_exports
from rankcall.config.resolve.options import options
from rankcall.config.resolve.rank_count import Count
from rankcall.model.request import Elastic, Program, Request, Shape
from rankcall.model.setting import Setting


def elastic_request(job: Job, program: Program | None, python: Setting[str]) -> Request:
    given, nodes = job.given, job.given.entries["nodes"]
    if program is None:
        raise conflict(f"{nodes.origin} is a range, but a check needs a fixed number of nodes", "Give one number.")
    if clash := given.commanded("world") or given.commanded("hosts") or given.commanded("hostfile"):
        summary = f"{nodes.origin} is a range, but {clash.origin} is for a fixed number of nodes"
        raise conflict(summary, "Run the command on each node, with --nproc_per_node.")
    command = [python.value, "-m", "torch.distributed.run"]
    for flag in dialects.rows(dialects.TORCHRUN):
        if flag.key in given.entries and given.commanded(flag.key) and given[flag.key] is not False:
            command.append(f"--{flag.name}" + (f"={given.entries[flag.key].text}" if flag.parse else ""))
    if given["ranks"] and "ranks" not in given.entries:  # Accelerate's num_processes, beside PET_NNODES.
        command.append(f"--nproc_per_node={given['ranks']}")
    elif job.follows_accelerate and not given["ranks"] and not job.strategy.cpu:
        command.append(f"--nproc_per_node={max(job.count_devices(), 1)}")
    ranks = given.setting("ranks") if isinstance(given["ranks"], int) else Setting(1)
    strategy = structs.replace(job.strategy, kind="ddp") if job.strategy.kind == "single" else job.strategy
    return Request(
        dialect=job.dialect,
        shape=Shape(ranks=ranks),
        options=options(given),
        program=program,
        python=python,
        exports=build_exports(job, Count(ranks, strategy), Placement()) if job.follows_accelerate else {},
        start=Elastic([*command, program.target, *program.arguments]),
        settings={key: entry.shown for key, entry in given.entries.items()},
        warnings=given.all_warnings(),
    )
