"""Settings that the original launchers accept silently, and then do not act on as the user would think."""

import os
import re
from collections.abc import Iterator

from rankcall.config.errors import conflict, ignored, tolerated
from rankcall.config.flags import accelerate
from rankcall.config.resolve.job import Job
from rankcall.config.resolve.rank_count import Count
from rankcall.config.sources import hardware
from rankcall.config.sources.text_file import missing
from rankcall.model.finding import Finding, Severity
from rankcall.model.request import Program
from rankcall.model.words import listing

_USES_ACCELERATE = re.compile(rb"^[ \t]*(?:from|import) +(?:accelerate|transformers|trl)\b", re.MULTILINE)


def warn_of_ignored_settings(job: Job, count: Count) -> None:
    for rule in (_flags_of_other_strategies, _unread_keys, _weakened_on_cpu, _clashes):
        job.given.warnings.extend(rule(job, count))


def _flags_of_other_strategies(job: Job, count: Count) -> Iterator[Finding]:
    given, kind = job.given, count.strategy.kind
    for table, applies, condition in (
        (accelerate.DEEPSPEED, kind == "deepspeed", "without DeepSpeed"),
        (accelerate.FSDP, kind == "fsdp", "without FSDP"),
        (accelerate.FP8, given["mixed_precision"] == "fp8", "without --mixed_precision fp8"),
        (accelerate.PARALLELISM, count.strategy.parallelism, "without --use_parallelism_config"),
    ):
        if not applies and (flags := [str(found.origin) for flag in table if (found := given.commanded(flag.key))]):
            fix = "Leave it out."
            if table is accelerate.DEEPSPEED and given.commanded("gradient_accumulation_steps"):
                fix = "Pass gradient_accumulation_steps to Accelerator() or TrainingArguments() in the script."
            yield ignored(f"{listing(flags)} has no effect {condition}, as under Accelerate", fix)
    if kind == "deepspeed" and given["dynamo_backend"] != "NO":
        summary = f"{given.setting('dynamo_backend').origin} has no effect with DeepSpeed, as under Accelerate"
        yield ignored(summary, "Compile the model in the script, or leave the setting out.")


def _unread_keys(job: Job, count: Count) -> Iterator[Finding]:
    given = job.given
    if given["cpu_affinity_in_file"] and not given["enable_cpu_affinity"]:
        summary = f"{given.setting('cpu_affinity_in_file').origin} has no effect, as under Accelerate"
        yield ignored(summary, "To bind the ranks to CPUs, pass --enable_cpu_affinity.")
    for section, kind in (("deepspeed_config", "deepspeed"), ("fsdp_config", "fsdp")):
        if job.config and job.config.sections.get(section) and count.strategy.kind != kind:
            summary = f"{section} in {job.config.path} has no effect, as {count.strategy.origin} chooses otherwise"
            yield ignored(summary, f"To use it, set distributed_type: {kind.upper()}.")


def _weakened_on_cpu(job: Job, count: Count) -> Iterator[Finding]:
    given, strategy = job.given, count.strategy
    if strategy.cpu and given["mixed_precision"] == "fp16":
        summary = f"{given.setting('mixed_precision').origin} is fp16, but on CPUs Accelerate computes in fp32"
        yield ignored(summary, "Use bf16 or no.")
    if strategy.cpu and strategy.kind in ("fsdp", "deepspeed"):
        name = "FSDP" if strategy.kind == "fsdp" else "DeepSpeed"
        summary = f"{strategy.origin} asks for {name}, but on CPUs Accelerate and the Trainer fall back to DDP"
        yield ignored(summary, f"Use rankcall.Accelerator, which runs {name} on CPUs, or leave out --cpu.")


def _clashes(job: Job, count: Count) -> Iterator[Finding]:
    given, strategy = job.given, count.strategy
    if (listed := given.find("gpu_ids")) and not strategy.cpu and listed.value.count(",") + 1 < count.ranks.value:
        summary = f"the GPUs are {listed}, fewer than this node's {count.ranks} ranks"
        yield tolerated(conflict(summary, "List a GPU for each rank."))
    if strategy.kind == "fsdp" and given["fsdp_cpu_ram_efficient_loading"] and not given["fsdp_sync_module_states"]:
        summary = (
            f"{given.setting('fsdp_sync_module_states').origin} is false, but fsdp_cpu_ram_efficient_loading is on"
        )
        yield tolerated(conflict(summary, "Only rank 0 loads the weights then: set both to true, or both to false."))
    path = given["deepspeed_config_file"] if strategy.kind == "deepspeed" else None
    if path and path != "none" and not os.path.exists(path):  # It may also be the config itself, in base64.
        yield tolerated(missing(path, "DeepSpeed's config file"))


def keep_cpu_ranks_in_step(job: Job, count: Count, program: Program | None) -> dict[str, str]:
    """Without a GPU and without ACCELERATE_USE_CPU, Accelerate makes each rank a world of one and the weights drift."""
    environ, strategy = job.environ, count.strategy
    if count.ranks.value * job.given["nodes"] == 1 or strategy.cpu or strategy.kind == "single":
        return {}
    if "ACCELERATE_USE_CPU" in environ or "PJRT_DEVICE" in environ or not hardware.has_only_cpus():
        return {}
    # The variable would silently turn DeepSpeed off, so such a job only gets a warning.
    deepspeed = (
        "deepspeed" in (job.dialect, strategy.kind)
        or "ACCELERATE_USE_DEEPSPEED" in environ
        or any(argument.startswith("--deepspeed") for argument in (program.arguments if program else ()))
    )
    if program and _imports_accelerate(program):
        if deepspeed:
            summary = "this host has no GPU, and Accelerate then takes each DeepSpeed rank for a job of its own"
            fix = 'Give Accelerator the handler InitProcessGroupKwargs(backend="gloo"), or use rankcall.Accelerator.'
            job.given.warn(tolerated(conflict(summary, fix)))
        else:
            summary = "this host has no GPU, so rankcall sets ACCELERATE_USE_CPU=true to keep the ranks in step"
            job.given.warn(conflict(summary, "Set it yourself, or pass --cpu.").finding.at(Severity.NOTE))
    return {} if deepspeed else {"ACCELERATE_USE_CPU": "true"}


def _imports_accelerate(program: Program) -> bool:
    if not os.path.isfile(program.target) or not os.access(program.target, os.R_OK):
        return False
    with open(program.target, "rb") as script:
        return _USES_ACCELERATE.search(script.read(2**20)) is not None
