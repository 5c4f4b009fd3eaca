"""The variables that every rank of a node gets, as its original launcher would have set them."""

import os
from collections.abc import Mapping

from rankcall.config.errors import conflict, ignored, invalid, tolerated
from rankcall.config.flags import accelerate
from rankcall.config.flags.flag import Table
from rankcall.config.resolve.hosts import Placement
from rankcall.config.resolve.job import Job
from rankcall.config.resolve.rank_count import Count
from rankcall.config.settings import Given
from rankcall.config.sources import hardware


def build_exports(job: Job, count: Count, placement: Placement) -> dict[str, str]:
    exports = _for_accelerate(job, count) if job.follows_accelerate else {}
    if placement.deepspeed:
        exports |= _for_deepspeed_launcher(job, count, placement)
    elif count.strategy.kind != "single":
        exports |= _for_torchrun(job, count, exports)
        exports |= _visible(",".join(map(str, placement.devices))) if placement.devices else {}
        if job.dialect == "accelerate" and not count.strategy.cpu:
            exports = _upper_case_copies(job.environ) | exports
    return exports


def _upper_case_copies(environ: Mapping[str, str]) -> dict[str, str]:
    """Accelerate sets every variable again in upper case before it calls torchrun, so `hf_home` works as HF_HOME."""
    return {name.upper(): value for name, value in environ.items() if name.upper() not in environ}


def _for_torchrun(job: Job, count: Count, earlier: Mapping[str, str]) -> dict[str, str]:
    given, environ = job.given, job.environ
    exports = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")}
    if count.ranks.value > 1 and "OMP_NUM_THREADS" not in {**environ, **earlier}:
        exports["OMP_NUM_THREADS"] = "1"
    if environ.get("TORCHELASTIC_ENABLE_FILE_TIMER") == "1":
        summary = "variable TORCHELASTIC_ENABLE_FILE_TIMER has no effect: rankcall runs no timer server"
        given.warn(ignored(summary, "If the script uses FileTimerClient, run it with: rankcall watch -- YOUR COMMAND"))
    # torchrun makes an id up for one node on a free port; the plan's stands in for that.
    named_meeting = job.follows_accelerate or given["nodes"] != 1 or given["main_port"] or given["rdzv_endpoint"]
    if named_meeting and not given["standalone"]:
        exports["TORCHELASTIC_RUN_ID"] = given["rdzv_id"] or "none"
    return exports


def _for_deepspeed_launcher(job: Job, count: Count, placement: Placement) -> dict[str, str]:
    given, environ, ranks = job.given, job.environ, count.ranks.value
    inherited = environ.get(hardware.visible_devices_variable() or "CUDA_VISIBLE_DEVICES")
    allowed = [device.strip() for device in (given["gpu_ids"] or inherited or "").split(",") if device.strip()]
    devices = [str(device) for device in placement.devices or range(ranks)]
    if not placement.devices and len(allowed) >= ranks:
        # DeepSpeed would count from 0 here, and so use GPUs that the user or the scheduler had ruled out.
        devices = sorted(allowed[:ranks], key=lambda device: (len(device), device))
    elif not placement.devices and allowed:
        summary = f"the number of ranks is {count.ranks}, but the visible GPUs are {','.join(allowed)}"
        fix = f"As under DeepSpeed, the ranks use GPUs 0 to {ranks - 1}. Make the two agree, or use --include."
        given.warn(tolerated(conflict(summary, fix)))
    exports = _visible(",".join(devices))
    exports["PYTORCH_NVML_BASED_CUDA_CHECK"] = environ.get("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    return exports | (_working_directory_first(environ) if given["nodes"] > 1 and not given["no_ssh"] else {})


def _visible(devices: str) -> dict[str, str]:
    return {"CUDA_VISIBLE_DEVICES": devices, hardware.visible_devices_variable() or "CUDA_VISIBLE_DEVICES": devices}


def _working_directory_first(environ: Mapping[str, str]) -> dict[str, str]:
    return {"PYTHONPATH": os.pathsep.join(filter(None, [os.getcwd(), environ.get("PYTHONPATH")]))}


def _for_accelerate(job: Job, count: Count) -> dict[str, str]:
    given, strategy = job.given, count.strategy
    exports = {"ACCELERATE_MIXED_PRECISION": given["mixed_precision"]}
    exports |= _for_deepspeed_plugin(job) if strategy.kind == "deepspeed" else _handed_on(given, accelerate.DYNAMO)
    if strategy.kind == "fsdp":
        exports |= {"ACCELERATE_USE_FSDP": "true", **_handed_on(given, accelerate.FSDP, lower_case=True)}
        exports["FSDP_RESHARD_AFTER_FORWARD"] = exports["FSDP_RESHARD_AFTER_FORWARD"].lower()
    if strategy.parallelism and strategy.kind != "single":
        exports |= _for_parallelism(given)
    if given["mixed_precision"] == "fp8":
        exports |= _for_fp8(given)
    if strategy.kind == "single":
        exports |= _for_one_process(given, cpu=strategy.cpu)
    elif strategy.cpu:
        # Not KMP_AFFINITY, which would pin every rank to the same cores.
        exports |= {"ACCELERATE_USE_CPU": "true", "KMP_BLOCKTIME": "1"}
    elif hardware.has_broken_p2p():  # Accelerate's PartialState raises unless both are set.
        exports |= {name: job.environ.get(name, "1") for name in ("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE")}
    if given["debug"]:
        exports["ACCELERATE_DEBUG_MODE"] = "true"
    if given["enable_cpu_affinity"]:
        exports["ACCELERATE_CPU_AFFINITY"] = "1"
    if given["gpu_ids"]:
        exports |= _visible(given["gpu_ids"])
    return exports | _threads(job, count)


def _handed_on(given: Given, table: Table, *, lower_case: bool = False) -> dict[str, str]:
    """Accelerate writes the booleans of some plugins as `true` and of others as `True`."""
    found = {flag.variable: given[flag.key] for flag in table if flag.variable}
    return {
        name: str(value).lower() if lower_case and isinstance(value, bool) else str(value)
        for name, value in found.items()
        if value is not None
    }


def _for_one_process(given: Given, *, cpu: bool) -> dict[str, str]:
    exports = {"ACCELERATE_USE_CPU": str(cpu)}
    if cpu:
        exports |= {"KMP_AFFINITY": "granularity=fine,compact,1,0", "KMP_BLOCKTIME": "1"}
    if (given["world"] or 1) > 1 or given["nodes"] > 1:  # For a script that starts its own ranks.
        exports["MASTER_ADDR"] = given["main_address"] or "127.0.0.1"
        exports["MASTER_PORT"] = str(given["main_port"] or 29500)
    return exports


def _for_deepspeed_plugin(job: Job) -> dict[str, str]:
    # Accelerate refuses a setting that stands both in its own config file and in DeepSpeed's.
    in_file = list(job.config.sections.get("deepspeed_config", [])) if job.config else []
    if job.given.setting("mixed_precision").origin.kind == "file" and "mixed_precision" not in in_file:
        in_file.append("mixed_precision")
    return {
        "ACCELERATE_USE_DEEPSPEED": "true",
        "ACCELERATE_CONFIG_DS_FIELDS": ",".join(in_file).lower(),
        "PYTHONPATH": os.pathsep.join(filter(None, [job.environ.get("PYTHONPATH"), os.getcwd()])),
        **_handed_on(job.given, accelerate.DEEPSPEED, lower_case=True),
    }


def _for_parallelism(given: Given) -> dict[str, str]:
    exports = {"ACCELERATE_USE_PARALLELISM_CONFIG": "true", **_handed_on(given, accelerate.PARALLELISM)}
    for kind in ("CP", "SP"):
        prefix = f"PARALLELISM_CONFIG_{kind}_"
        if exports[prefix + "SIZE"] == "1":
            kept = (prefix + "SIZE", prefix + "BACKEND")
            exports = {name: value for name, value in exports.items() if name in kept or not name.startswith(prefix)}
    return exports


def _for_fp8(given: Given) -> dict[str, str]:
    overrides = given["fp8_override_linear_precision"] or (False, False, False)
    if len(overrides) != 3:
        origin = given.setting("fp8_override_linear_precision").origin
        raise invalid(f"{origin} needs three values", "Give one each for fprop, dgrad and wgrad: false,false,true.")
    passes = zip(("FPROP", "DGRAD", "WGRAD"), overrides, strict=True)
    return _handed_on(given, accelerate.FP8) | {f"ACCELERATE_FP8_OVERRIDE_{name}": str(on) for name, on in passes}


def _threads(job: Job, count: Count) -> dict[str, str]:
    if threads := job.given["num_cpu_threads_per_process"]:
        return {"OMP_NUM_THREADS": str(threads)}
    if job.environ.get("OMP_NUM_THREADS"):
        return {}
    if count.strategy.cpu:
        return {"OMP_NUM_THREADS": str(max(hardware.usable_cores() // count.ranks.value, 1))}
    return {} if count.strategy.kind == "deepspeed" else {"OMP_NUM_THREADS": "1"}
