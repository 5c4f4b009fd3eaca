"""Reads a launch command, with its variables, config file and scheduler, into a Request."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from msgspec import structs

from rankcall.config import values
from rankcall.config.errors import NeedsOriginal, invalid
from rankcall.config.flags import dialects, rankcall
from rankcall.config.resolve.elastic import elastic_request
from rankcall.config.resolve.hosts import place
from rankcall.config.resolve.ignored_settings import keep_cpu_ranks_in_step, warn_of_ignored_settings
from rankcall.config.resolve.interpreter import choose_python
from rankcall.config.resolve.job import Job
from rankcall.config.resolve.logs import read_logs
from rankcall.config.resolve.node_env import build_exports
from rankcall.config.resolve.options import options
from rankcall.config.resolve.program import check_exists, read_program
from rankcall.config.resolve.rank_count import Count, count_ranks
from rankcall.config.resolve.rendezvous import (
    adopt_pet_variables,
    agent_hosts_store,
    apply_rendezvous_options,
    build_shape,
    use_port_of_older_torchrun,
)
from rankcall.config.resolve.strategy import Strategy, choose_strategy
from rankcall.config.schedulers import kubeflow
from rankcall.config.settings import Given, from_variable
from rankcall.config.sources.accelerate_file import add_config, find_config
from rankcall.config.sources.command_line import read_flags
from rankcall.config.sources.refused_command import watch_command
from rankcall.config.sources.ssh_assignment import Assignment, find_assignment
from rankcall.model.request import (
    USUAL_EXIT_BARRIER_TIMEOUT,
    USUAL_SHUTDOWN_TIMEOUT,
    USUAL_SIGNALS,
    Dialect,
    OverSsh,
    Program,
    Request,
    Shape,
)
from rankcall.model.setting import Setting

# torchrun reads these where the flag is not given, and so also when Accelerate calls it.
_TORCHRUN_VARIABLES = (
    ("shutdown_timeout", values.duration, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"),
    ("exit_barrier_timeout", values.duration, "TORCH_ELASTIC_EXIT_BARRIER_TIMEOUT"),
    ("log_line_prefix_template", values.text, "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"),
)


def read_request(
    dialect: Dialect,
    argv: Sequence[str],
    environ: Mapping[str, str],
    count_devices: Callable[[str], int],
    *,
    needs_program: bool = True,
    prog: str | None = None,
) -> Request:
    """Raises Refusal for bad input. `count_devices(python)` is called once at most, if the job depends on it."""
    prog = prog or f"rankcall {dialects.COMMANDS[dialect]}"
    try:
        return _read_request(dialect, argv, environ, count_devices, needs_program, prog)
    except NeedsOriginal as refusal:
        raise (refusal.offering(watch_command(dialect, argv, environ)) if needs_program else refusal) from None


def _read_request(
    dialect: Dialect,
    argv: Sequence[str],
    environ: Mapping[str, str],
    count_devices: Callable[[str], int],
    needs_program: bool,
    prog: str,
) -> Request:
    given, rest = _read_command(dialect, argv, environ, prog)
    python = choose_python(dialect, given, environ)
    assignment = find_assignment(environ)
    job = _read_job(dialect, given, environ, assignment, functools.cache(lambda: count_devices(python.value)))
    if needs_program and not rest:
        given.refuse_unsupported()
        raise invalid(f"{prog} was given no script", f"Name it after the flags: {prog} [flags] train.py")
    program = read_program(given, rest)
    if isinstance(given["nodes"], tuple):
        return elastic_request(job, program, python)
    given.refuse_unsupported()
    request = _assemble(job, assignment, program, python, needs_program)
    if program and not isinstance(request.start, OverSsh):  # Over ssh, only the hosts need the script.
        check_exists(program, environ)
    return request


def _read_command(
    dialect: Dialect, argv: Sequence[str], environ: Mapping[str, str], prog: str
) -> tuple[Given, list[str]]:
    groups = dialects.GROUPS[dialect]
    given = Given(dialects.rows(groups))
    rest = read_flags(argv, groups, given, prog, abbreviations=dialect in ("torchrun", "deepspeed"))
    given.add_variables("RANKCALL_", dialects.rows(dialects.OWN), environ)
    if dialect == "launch":
        given.add_variables("RANKCALL_", [rankcall.HOSTS], environ)
    if dialect == "torchrun" or (dialect == "launch" and kubeflow.is_elastic(environ)):
        given.add_variables("PET_", dialects.rows(dialects.TORCHRUN), environ)
    for key, parser, variable in _TORCHRUN_VARIABLES:
        given.supply(key, from_variable(environ, parser, variable))
    return given, rest


def _read_job(
    dialect: Dialect,
    given: Given,
    environ: Mapping[str, str],
    assignment: Assignment | None,
    count_devices: Callable[[], int],
) -> Job:
    if dialect not in ("accelerate", "launch"):
        return Job(dialect, given, environ, None, Strategy(), count_devices)
    source = assignment.config if assignment else find_config(given, environ)
    config = add_config(*source, given) if source else None
    job = Job(dialect, given, environ, config, choose_strategy(given, config), count_devices)
    if dialect == "accelerate":
        adopt_pet_variables(job)
    return job


def _assemble(
    job: Job, assignment: Assignment | None, program: Program | None, python: Setting[str], is_launch: bool
) -> Request:
    given = job.given
    placement = place(job, assignment)
    if placement.start and not given["dry_run"]:
        job = _without_counting(job)
    apply_rendezvous_options(given)
    if job.dialect == "torchrun":
        use_port_of_older_torchrun(given, python.value)
    count = count_ranks(job)
    shape = build_shape(job, count)
    exports = build_exports(job, count, placement)
    if not placement.start:
        exports |= keep_cpu_ranks_in_step(job, count, program)
    if job.follows_accelerate:
        warn_of_ignored_settings(job, count)
    plain = count.strategy.kind == "single" and is_launch
    shutdown_timeout, exit_barrier_timeout = given["shutdown_timeout"], given["exit_barrier_timeout"]
    said = assignment.said if assignment else ()
    return Request(
        dialect=job.dialect,
        shape=shape,
        options=options(given),
        program=program,
        python=python,
        device=_device(job, count),
        exports=exports,
        agent_store=not placement.deepspeed and agent_hosts_store(job, shape),
        logs=read_logs(given, shape.ranks.value),
        signals=given["signals_to_handle"] or USUAL_SIGNALS,
        shutdown_timeout=USUAL_SHUTDOWN_TIMEOUT if shutdown_timeout is None else shutdown_timeout,
        exit_barrier_timeout=USUAL_EXIT_BARRIER_TIMEOUT if exit_barrier_timeout is None else exit_barrier_timeout,
        protocol="deepspeed" if placement.deepspeed else "plain" if plain else "torchrun",
        local_rank_argument=placement.deepspeed and _passes_local_rank(job),
        share=placement.share,
        start=placement.start,
        settings=_settings(given, shape, python),
        warnings=[warning for warning in given.all_warnings() if warning.summary not in said],
    )


def _without_counting(job: Job) -> Job:
    """The host that only starts the others may have no GPU at all. Each agent counts its own."""
    strategy = structs.replace(job.strategy, kind="ddp") if job.strategy.kind == "unstated" else job.strategy
    return structs.replace(job, strategy=strategy, count_devices=lambda: 1)


def _passes_local_rank(job: Job) -> bool:
    # Accelerate gives DeepSpeed's launcher --no_local_rank, except under nossh.
    return not job.given["no_local_rank"] and (job.dialect == "deepspeed" or job.given["launcher"] == "nossh")


def _device(job: Job, count: Count) -> Literal["cpu", "gpu", "any"]:
    if count.strategy.cpu:
        return "cpu"
    # DeepSpeed also runs on CPUs, and MULTI_XPU and its kind are not GPUs that NVML knows.
    of_another_make = job.given["distributed_type"] not in (None, "NO", "MULTI_GPU", "FSDP", "DEEPSPEED")
    return "gpu" if count.strategy.kind in ("ddp", "fsdp") and not of_another_make else "any"


def _settings(given: Given, shape: Shape, python: Setting[str]) -> dict[str, Setting[Any]]:
    """What decides the job comes first, as it was settled; then the rest, as it was read."""
    settled = {name: getattr(shape, name) for name in ("nodes", "node_rank", "ranks", "main_address", "main_port")}
    settled["python"] = python
    written = {key: entry.shown for key, entry in given.entries.items()}
    return settled | {key: setting for key, setting in (given.used | written).items() if key not in settled}
