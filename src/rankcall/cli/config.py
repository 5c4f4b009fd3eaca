"""`rankcall config`: writes a config file that Accelerate also reads, from flags or from a few questions."""

import functools
import os
import sys
from collections.abc import Sequence

from rankcall.collect.gpu.count import count_devices
from rankcall.config import values
from rankcall.config.errors import conflict, invalid, quoted
from rankcall.config.flags import accelerate, dialects
from rankcall.config.flags.flag import Flag
from rankcall.config.resolve.interpreter import choose_python
from rankcall.config.resolve.rank_count import share_out
from rankcall.config.resolve.strategy import Strategy, choose_strategy
from rankcall.config.settings import Entry, Given
from rankcall.config.sources.accelerate_file import add_config, default_path, read_config
from rankcall.config.sources.command_line import read_flags
from rankcall.config.writer import config_document, write_config
from rankcall.model.finding import Refusal
from rankcall.model.setting import Origin, Setting
from rankcall.report.terminal import render

_NOT_KEYS = ("num_cpu_threads_per_process", "enable_cpu_affinity", "same_network", "quiet")
_GROUPS = {
    "The job (`default` asks nothing and keeps an existing file; `update` changes an existing one)": tuple(
        flag for flag in accelerate.GENERAL if flag.name not in _NOT_KEYS
    ),
    **{name: dialects.ACCELERATE[name] for name in ("torch.compile", "FSDP", "DeepSpeed through Accelerate", "fp8")},
    "Parallelism": accelerate.PARALLELISM,
}
_FLAGS = dialects.by_name(_GROUPS)
_STRATEGY = Flag("strategy", values.choice("ddp", "fsdp", "deepspeed", "cpu"))
_STRATEGY_FLAGS = {"fsdp": "use_fsdp", "deepspeed": "use_deepspeed", "cpu": "cpu"}
_TYPES = {"fsdp": "FSDP", "deepspeed": "DEEPSPEED"}


def main(argv: Sequence[str]) -> int:
    mode = argv[0] if argv and argv[0] in ("default", "update") else ""
    given = Given(dialects.rows(_GROUPS))
    prog = "rankcall config [default | update]"
    if rest := read_flags(argv[bool(mode) :], _GROUPS, given, prog, abbreviations=False, operands=""):
        raise invalid(f"rankcall config does not take {quoted(rest[0])}", "Name the file with --config_file.")
    path = os.path.expanduser(given["config_file"] or default_path(os.environ))
    if mode == "default" and os.path.exists(path):
        print(f"{path} exists, and is left as it is.")
        return 0
    if not mode and set(given.entries) <= {"config_file"}:
        _interview(given)
    config = add_config(path, read_config(path), given) if mode == "update" else None
    strategy = choose_strategy(given, config)
    if strategy.cpu and strategy.kind in _TYPES:
        raise conflict(f"a config file cannot hold both {strategy.origin} and --cpu", "Pass --cpu at the launch.")
    if given["node_rank"] >= given["nodes"]:
        raise conflict(f"machine_rank is {given['node_rank']}, but num_machines is {given['nodes']}", "Count from 0.")
    ranks = given["world"] or _usual_ranks(given, cpu=strategy.cpu)
    share_out(given, Setting(ranks, Origin("flag", "num_processes")), given.setting("nodes"))
    distributed_type = _distributed_type(given, strategy, ranks)
    given.put("cpu", Setting(strategy.cpu))
    kept = write_config(path, config_document(given, distributed_type, ranks))
    sys.stderr.writelines(map(render, given.all_warnings()))
    print(f"Wrote {path}." + (f" The file that was there is now {kept}." if kept else ""))
    return 0


def _distributed_type(given: Given, strategy: Strategy, ranks: int) -> str:
    if strategy.origin.kind == "file" and not given["cpu"]:
        # An update keeps the file's type, unless its new count turns one process into several, or the reverse.
        resized = given.commanded("world") and (strategy.kind == "single") != (ranks == 1)
        if not resized:
            return str(given["distributed_type"])
    if strategy.kind in _TYPES:
        return _TYPES[strategy.kind]
    if ranks == 1:
        return "NO"
    on_cpus = strategy.cpu or (strategy.kind == "unstated" and not _devices())
    return "MULTI_CPU" if on_cpus else "MULTI_GPU"


@functools.cache
def _devices() -> int:
    return count_devices(choose_python("launch", Given(()), os.environ).value, os.environ)


def _usual_ranks(given: Given, *, cpu: bool) -> int:
    if cpu:
        each = 1
    elif given["gpu_ids"]:
        each = len(given["gpu_ids"].split(","))
    else:
        each = max(_devices(), 1)
    return each * int(given["nodes"])


def _interview(given: Given) -> None:
    _ask(given, _FLAGS["num_machines"], "How many machines", 1)
    if given["nodes"] > 1:
        _ask(given, _FLAGS["machine_rank"], "This machine's number, 0 for the main one", 0)
        _ask(given, _FLAGS["main_process_ip"], "The main machine's name or address (none under a scheduler)", "")
        _ask(given, _FLAGS["main_process_port"], "Its port", 29500)
    _ask(given, _STRATEGY, "Train with ddp, fsdp, deepspeed or cpu", "ddp" if _devices() else "cpu")
    if flag := _STRATEGY_FLAGS.get(given["strategy"]):
        given.put(flag, Setting(True, Origin("flag", "the answer")))
    if given["strategy"] == "deepspeed":
        _ask(given, _FLAGS["zero_stage"], "ZeRO stage", 2)
    elif given["strategy"] == "fsdp":
        _ask(given, _FLAGS["fsdp_version"], "FSDP version", 2)
        _ask(given, _FLAGS["fsdp_auto_wrap_policy"], "Wrapping policy", "TRANSFORMER_BASED_WRAP")
    usual = _usual_ranks(given, cpu=given["strategy"] == "cpu")
    _ask(given, _FLAGS["num_processes"], "How many ranks on all machines together", usual)
    _ask(given, _FLAGS["mixed_precision"], "Mixed precision: no, bf16, fp16 or fp8", "no")


def _ask(given: Given, flag: Flag, question: str, usual: object) -> None:
    while True:
        try:
            answer = input(f"{question} [{usual}]: ").strip()
        except EOFError:
            fix = "Answer each question, give the settings as flags, or run `rankcall config default`."
            raise invalid("the input ended before the last question, so nothing was written", fix) from None
        try:
            return given.add(Entry(flag, answer or str(usual), Origin("flag", "the answer")), lenient=False)
        except Refusal as refusal:
            print(f"  {refusal.finding.summary}. {refusal.finding.fix}")
