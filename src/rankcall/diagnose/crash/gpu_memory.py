"""Tells apart the ways in which a rank runs out of GPU memory, since each has another fix."""

import re
from collections.abc import Sequence

from msgspec import structs

from rankcall.diagnose.candidates import SAME_GPU, Candidate
from rankcall.diagnose.guesses import guessed
from rankcall.diagnose.secondary_failures import said
from rankcall.model.codes import Code
from rankcall.model.finding import Finding
from rankcall.model.ranks import RankView
from rankcall.model.stacks import passes_through

FIX = (
    "Lower the batch size or the sequence length and accumulate gradients, turn on gradient checkpointing, or shard "
    "the model (FSDP, ZeRO). `nvidia-smi` shows whether another process holds memory."
)
# The fix by the "file:function" that was running. The first that matches wins.
_FIXES = {
    # Lightning runs the whole step inside the optimizer's.
    r"torch/nn/modules/module\.py:\w*_call_impl|torch/autograd/": FIX,
    r"torch/serialization\.py:\w*load": (
        'Load the checkpoint with `map_location="cpu"`. Without that, every rank loads it onto the GPU that saved it.'
    ),
    r"modeling_utils\.py:from_pretrained|torch/nn/modules/module\.py:_apply|parallel/distributed\.py:__init__"
    r"|deepspeed/__init__\.py:initialize": (
        "The model itself does not fit, whatever the batch size. Shard it (FSDP, ZeRO-3), offload it, or load it in "
        "bf16 or quantised. `nvidia-smi` shows whether other processes, or other ranks, hold memory on that GPU."
    ),
    r"torch/optim/\w+\.py:|runtime/zero/stage\w+\.py:(?:step|initialize_optimizer_states)": (
        "The optimizer's state does not fit. Shard or offload it (ZeRO, FSDP), use an 8-bit optimizer, or train fewer "
        "parameters (LoRA). A smaller batch helps only a little."
    ),
    r"trainer_pt_utils\.py:nested_concat": (
        "Trainer keeps all the evaluation's logits on the GPU. Set `eval_accumulation_steps`, or shrink them in "
        "`preprocess_logits_for_metrics`."
    ),
}
_FRAGMENTED = (
    "Much of the memory is reserved but unused, so first set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
)
_LEAVE_ROOM = (
    "CUDA or NCCL found no room of its own. See in `nvidia-smi` whether another process holds that GPU, or every rank "
    "uses GPU 0, and call `torch.cuda.empty_cache()` before that line. If the job itself fills the GPU:"
)
_HOLDERS = Candidate(
    Code.STALE_STATE,
    "ranks of an earlier run, or another job, still hold the memory",
    "`nvidia-smi` on that node lists the holders. End those that are left over, or choose free GPUs with "
    "CUDA_VISIBLE_DEVICES.",
)
_TOO_LARGE = Candidate(Code.GPU_OUT_OF_MEMORY, "the job needs more than the others leave it", FIX)

# CUDACachingAllocator.cpp, from torch 2.1 on and before. In a container it cannot tell which process is its own.
_TOTAL = ("total capaci?ty of SIZE", "SIZE total capacity")
_FREE = ("SIZE is free", "SIZE free;")
_OWN = ("this process has SIZE", "SIZE reserved in total", "SIZE is allocated by PyTorch.{0,200}? SIZE is reserved")
_UNUSED = ("SIZE is reserved by PyTorch but unallocated",)
_OPENS_THE_GPU = re.compile(r"torch/cuda/\w+\.py:(?:set_device|_lazy_init|mem_get_info)$")
_MAKES_A_GROUP = re.compile(r"distributed_c10d\.py:(?:init_process_group|_new_process_group_helper)$")
_OUTSIDE_THE_ALLOCATOR = re.compile(r"CUDA error: out of memory|(?i:Cuda) failure|Failed to CUDA c?alloc")
_UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


def refined(found: Finding, view: RankView) -> Finding:
    """The finding for a rank that ran out, with what the allocator's figures and the rank's stack add to it."""
    total, free, own, unused = (_bytes_in(said(view), wordings) for wordings in (_TOTAL, _FREE, _OWN, _UNUSED))
    stack = view.raised.stack if view.raised else ()
    special = next((fix for where, fix in _FIXES.items() if passes_through(stack, re.compile(where))), "")
    share = (total - free - own) / total if total and free is not None and own is not None else 0
    if share > 0.5:
        return _held_by_others(found, f"of which other processes hold {share:.0%}", special)
    if passes_through(stack[:1], _OPENS_THE_GPU):
        return _held_by_others(found, "which was full before the rank had put anything on it", special)
    if passes_through(stack, _MAKES_A_GROUP):
        return _held_by_others(found, "which was too full for NCCL to set up a process group", special)
    if not special and stack and _OUTSIDE_THE_ALLOCATOR.search(said(view)):
        special = f"{_LEAVE_ROOM} {FIX}"
    fix = special or found.fix
    if share > 0.2:
        fix = f"Other processes hold {share:.0%} of that GPU: end them, or choose a free GPU. Otherwise: {fix}"
    return structs.replace(found, fix=f"{_FRAGMENTED} {fix}" if total and unused and unused > total / 5 else fix)


def _held_by_others(found: Finding, how: str, special_fix: str) -> Finding:
    found = structs.replace(found, code=Code.STALE_STATE, summary=f"{found.summary}, {how}", ranks=(), fix=_HOLDERS.fix)
    return guessed(found, [_HOLDERS, SAME_GPU, _TOO_LARGE._replace(fix=special_fix or FIX)])


def _bytes_in(message: str, wordings: Sequence[str]) -> float | None:
    """The sum of the sizes in the first wording that fits."""
    for pattern in wordings:
        if found := re.search(pattern.replace("SIZE", r"\b(\d{1,9}(?:\.\d+)? \w+)"), message):
            return sum(float(number) * _UNITS.get(unit, 1) for number, unit in map(str.split, found.groups()))
    return None
