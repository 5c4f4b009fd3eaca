"""What a job was doing when it came to a stop, going by its progress bars, its libraries' lines and its stacks."""

import re
from enum import Enum
from typing import NamedTuple

from rankcall.diagnose.crash.wording import headline
from rankcall.diagnose.secondary_failures import is_bystanders_error
from rankcall.logs.model import Kind, Match, Trace
from rankcall.logs.reconstruct.job import LoggedJob, first_timeout, is_chore
from rankcall.model.stacks import passes_through

STARTING_CALLS = 30  # Collectives that a job may make before its first step is done.


class Phase(Enum):
    AFTER_AN_ERROR = "after a rank had printed an error"
    BUILDING = "while waiting to build an extension"
    FETCHING = "while waiting for a batch"
    PREPARING = "while the data or the model was being prepared"
    STARTING = "at the job's start"
    COPYING = "in a broadcast of weights or buffers"
    FIRST_STEP = "in the first step"
    TRAINING = "during training"
    EPOCH_END = "at the end of an epoch"
    ROUND_STEP = "at a step at which jobs often save or evaluate"
    GENERATING = "during `generate`"
    GATHERING = "while gathering results"
    EVALUATING = "during an evaluation"
    SAVING = "during a save"
    FINISHING = "after the training had ended"
    UNKNOWN = ""

    @property
    def is_a_hint(self) -> bool:
        """Whether some causes of a hang are likelier here than elsewhere."""
        return self not in (Phase.TRAINING, Phase.UNKNOWN)


class Seen(NamedTuple):
    phase: Phase
    sign: str = ""  # The line that shows it.


# Libraries' "file:function" in a waiting rank's stack. The first that matches wins.
_STACKS = {
    Phase.BUILDING: r"torch/utils/file_baton\.py:wait",
    Phase.FETCHING: r"torch/utils/data/dataloader\.py:(?:_try_get_data|_shutdown_workers)",
    Phase.PREPARING: r":(?:local_)?main_process_first|:_goes_first",
    Phase.GENERATING: r"transformers/generation[/_]utils\.py:",
    Phase.SAVING: r":_?save_(?:checkpoint|state|model|pretrained|fsdp_\w+|16bit_model)$|:(?:get_|full_)?state_dict$"
    r"|torch/distributed/checkpoint/state_dict_saver\.py:",
    Phase.STARTING: r"parallel/distributed\.py:__init__|deepspeed/runtime/engine\.py:__init__|:init_process_group",
    Phase.FINISHING: r":destroy_process_group",
    Phase.EVALUATING: r"trainer\w*\.py:(?:evaluate|predict|evaluation_loop)|loops/\w*/?evaluation_loop\.py:",
    Phase.GATHERING: r"accelerate/utils/operations\.py:\w*gather|torchmetrics/|distributed_c10d\.py:all_gather$",
}
_EVALUATION = re.compile(r"(?i)\bval|eval|test|predict|infer|sanity")
_PREPARATION = re.compile(r"(?i)load|fetch|\bmap\b|tokeniz|generating|filter|resolv|extract|scan|process|format|pars")
_WHOLE_EPOCH = re.compile(r"'epoch': '?(?:[1-9]\d*(?:\.0+)?|\d+\.99\d*)'?}")  # In Trainer's log.
_SHARDING = re.compile(
    r"torch/distributed/(?:_composable/)?fsdp/|deepspeed/runtime/zero/(?:partition|parameter_off|stage3)"
)
_LARGE = 100_000  # Elements. Metrics are smaller, and a module's weights are larger.


def phase(job: LoggedJob) -> Seen:
    timeout = first_timeout(job)
    for error in (trace for trace in job.log.traces if timeout and timeout.place.follows(trace.place)):
        if error.raised and error.stack and not is_bystanders_error(error.raised):
            return Seen(
                Phase.AFTER_AN_ERROR, f"{error.place}: shortly before the hang, a rank printed {headline(error.raised)}"
            )
    for found, functions in _STACKS.items():
        if trace := _stack_through(job, re.compile(functions)):
            return Seen(found, f"{trace.place}: a rank's stack shows that it stopped {found.value}.")
    found, line = _from_output(job)
    return Seen(found, f"The last sign of life was {line}" if line else "")


def is_sharded(job: LoggedJob) -> bool:
    """Whether the model's weights are spread over the ranks, by ZeRO-3 or FSDP."""
    weights = (
        one["op"].startswith(("_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE")) and (one.number("outputs") or 0) > _LARGE
        for one in job.log.all(Kind.WORK)
    )
    return bool(job.log.first(Kind.SHARDED) or any(weights) or _stack_through(job, _SHARDING))


def _stack_through(job: LoggedJob, functions: re.Pattern[str]) -> Trace | None:
    distinct = {id(trace.stack): trace for trace in reversed(job.log.traces)}  # Ranks at one place share their stack.
    return next((trace for trace in distinct.values() if passes_through(trace.stack, functions)), None)


def _from_output(job: LoggedJob) -> tuple[Phase, Match | None]:
    timeout = first_timeout(job)
    lines = job.log.all(Kind.PROGRESS, Kind.LOOP_BEGUN, Kind.CHORE, Kind.FINISHED)
    lines = [one for one in lines if timeout and one.place.file == timeout.place.file] or lines
    last = max(lines, key=lambda one: one.place.line, default=None)
    numbers = [number for one in job.log.all(Kind.WORK) if (number := one.number("seq"))]
    early = bool(numbers) and max(numbers) <= STARTING_CALLS
    works = job.log.all(Kind.WORK)
    weights = all(one["op"] == "BROADCAST" and (one.number("inputs") or 0) > 10 * _LARGE for one in works)
    if works and weights and not early and not job.stepped:
        return Phase.COPYING, None
    if last is None:
        return Phase.STARTING if early else Phase.UNKNOWN, None
    if last.kind is Kind.CHORE:
        return Phase.SAVING if last["save"] else Phase.EVALUATING, last
    if last.kind is Kind.FINISHED:
        return Phase.FINISHING, last
    done, total = last.number("done"), last.number("total")
    if is_chore(last) and _EVALUATION.search(last["label"]):
        return Phase.EVALUATING, last
    if is_chore(last) and not job.stepped:
        if "100%" not in last.text:
            return Phase.PREPARING, last
        return Phase.STARTING if early or (not numbers and _PREPARATION.search(last["label"])) else Phase.UNKNOWN, last
    if last.kind is Kind.LOOP_BEGUN:
        return Phase.EPOCH_END if job.stepped else Phase.FIRST_STEP, last
    recent = [one.text for one in job.log.all(Kind.PROGRESS)[-2:]]
    if (done and total and total - done <= max(1, total // 100)) or any(map(_WHOLE_EPOCH.search, recent)):
        return Phase.EPOCH_END, last
    if done and done % 50 == 0:
        return Phase.ROUND_STEP, last
    return Phase.STARTING if early and not job.stepped else Phase.TRAINING, last
