"""Chooses a remedy for ranks that have failed with one error."""

import re
from collections.abc import Sequence

from rankcall.diagnose.remedies import hangs
from rankcall.diagnose.remedies.table import Advice, Remedy
from rankcall.model import words
from rankcall.model.ranks import JobSnapshot, RankView
from rankcall.model.stacks import passes_through

# A loader, `datasets.map` and a process pool, on losing a child process.
CHILD_DIED = r"\) exited unexpectedly|subprocesses has abruptly died|process pool was terminated abruptly"
# In the words of CPython, torch, CUDA, safetensors, Transformers and DeepSpeed. The first that matches wins.
SIGNS = {
    Remedy.UNUSED_PARAMETERS: r"Expected to have finished reduction in the prior iteration"
    r"|LightningModule has parameters that were not used",
    Remedy.MARKED_TWICE: r"Expected to mark a variable ready only once",
    Remedy.INDEX_OUT_OF_RANGE: r"device-side assert triggered",
    Remedy.BUILD_FOR_THIS_GPU: r"no kernel image is available",
    Remedy.NO_NVLS: r"Failed to bind NVLink SHARP|transport/nvls\.cc",
    Remedy.ASYNCHRONOUS_CUDA: r"an illegal (?:memory access|instruction) was encountered|unspecified launch failure"
    r"|misaligned address|CUBLAS_STATUS_EXECUTION_FAILED|CUDNN_STATUS_EXECUTION_FAILED",
    Remedy.REBUILD: r"undefined symbol: |version `(?:GLIBC|CXXABI)\w*_[\d.]+' not found"
    r"|\.so[.\d]*: cannot open shared object file|numpy\.dtype size changed",
    Remedy.COMPILER: r"Error building extension|Ninja is required|CUDA_HOME (?:does not exist|environment variable)"
    r"|CUDAMismatchException|Failed to find C compiler",
    Remedy.MISSING_PART: r"No module named '\w+\.[\w.]+'",
    Remedy.INSTALL: r"^(?:ModuleNotFoundError|importlib\.metadata\.PackageNotFoundError)\b|No module named ",
    Remedy.MATCHING_VERSIONS: r"^ImportError: cannot import name(?!.*circular import)"
    r"|^AttributeError: module '(?:torch|numpy|transformers|accelerate|deepspeed)[\w.]*' has no attribute",
    Remedy.MODEL_NOT_FOUND: r"GatedRepoError|RepositoryNotFoundError|HFValidationError|LocalEntryNotFoundError"
    r"|DatasetNotFoundError|is not a local folder and is not a valid model|couldn't connect to 'https://"
    r"|does not appear to have a file named|Error no file named|Can't load (?:the )?\w+ (?:for|of) '|gated repo"
    r"|Incorrect path_or_model_id",
    Remedy.DAMAGED_FILE: r"PytorchStreamReader failed|MetadataIncompleteBuffer|HeaderTooSmall|InvalidHeader"
    r"|incomplete metadata|header too small|pickle data was truncated|EOFError: Ran out of input",
    Remedy.CHECKPOINT_DIFFERS: r"Error\(s\) in loading state_dict",
    Remedy.MISSING_FILE: r"^FileNotFoundError\b|^\w+Error: .*No such file or directory",
    Remedy.CHILD_DIED: CHILD_DIED,
    Remedy.ACTOR_DIED: r"ray\.exceptions\.(?:ActorDied|ActorUnavailable|RayActor|WorkerCrashed)Error",
    Remedy.RACE_TO_CREATE: r"^FileExistsError\b",
    Remedy.PERMISSION: r"^PermissionError: \[Errno 13\]|Read-only file system",
    Remedy.TRACKER_LOGIN: r"^wandb\.errors\.[\w.]+: (?:api_key not configured|No API key configured)",
    Remedy.SAME_DEVICE: r"Expected all tensors to be on the same device|No backend type associated with device type"
    r"|Tensors must be CUDA and dense|Input type \(torch\.FloatTensor\) and weight type \(torch\.cuda",
    Remedy.CUDA_AFTER_FORK: r"Cannot re-initialize CUDA in forked subprocess",
    Remedy.FP32_WEIGHTS: r"Attempting to unscale FP16 gradients",
    Remedy.SAME_PRECISION: r"expected scalar type (?:Half|Float|BFloat16) but found (?:Half|Float|BFloat16|Double)"
    r"|mat1 and mat2 (?:must|to) have the same dtype|Input type \(.*\) and (?:bias|weight) type \(.*\) should be the",
    Remedy.NO_BF16: r"Your setup doesn't support bf16|Current CUDA Device does not support bfloat16",
    Remedy.LOSS_SCALE: r"Current loss scale already at minimum|Minimum loss scale reached",
    Remedy.THROUGH_MODULE: r"'(?:Distributed)?DataParallel' object has no attribute",
    Remedy.NO_GROUP: r"Default process group has not been initialized",
    Remedy.NO_GRADIENT: r"element 0 of tensors does not require grad",
    Remedy.PAD_THE_BATCH: r"stack expects each tensor to be equal size|each element in list of batch should be",
}
_SIGNS = {remedy: re.compile(sign, re.MULTILINE) for remedy, sign in SIGNS.items()}
# The files and functions in which a rank stands while it writes a checkpoint.
_WRITERS = re.compile(
    r"torch/serialization\.py:_?save|safetensors/\w+\.py:save_|numpy/lib/\w+\.py:_?save|transformers/\w+\.py:_?save"
)
_STARTS_A_PROGRAM = re.compile(r"/subprocess\.py:_execute_child")
_READERS = re.compile(
    r"torch/serialization\.py:_?load|safetensors/\w+\.py:load|numpy/lib/\w+\.py:load|:from_pretrained"
)


def for_error(error: str, views: Sequence[RankView], snapshot: JobSnapshot) -> Advice | None:
    """`error` is what the first of these ranks said as it failed."""
    remedy = next((remedy for remedy, sign in _SIGNS.items() if sign.search(error)), None)
    if remedy is Remedy.UNUSED_PARAMETERS:
        return hangs.unused_parameters(views) or Advice(remedy)
    if remedy is Remedy.MISSING_FILE and _is_in(views[0], _STARTS_A_PROGRAM):
        return Advice(Remedy.MISSING_PROGRAM)
    about_a_file = remedy in (Remedy.MISSING_FILE, Remedy.DAMAGED_FILE, Remedy.MODEL_NOT_FOUND)
    if about_a_file or (remedy is None and _is_in(views[0], _READERS)):
        failed = {view.rank for view in views}
        if writers := [view.rank for view in snapshot.ranks if view.rank not in failed and _is_in(view, _WRITERS)]:
            return Advice(
                Remedy.WAIT_FOR_THE_WRITER, [f"At that moment {words.ranks(writers)} had not finished a save."]
            )
    if remedy is Remedy.MISSING_FILE and _only_on_other_nodes(views, snapshot):
        return Advice(Remedy.FILE_ON_EVERY_NODE)
    return Advice(remedy) if remedy else None


def _is_in(view: RankView, functions: re.Pattern[str]) -> bool:
    return passes_through(view.raised.stack if view.raised else view.stack, functions)


def _only_on_other_nodes(views: Sequence[RankView], snapshot: JobSnapshot) -> bool:
    """Whether the node of rank 0, which is where scripts write their files, is spared."""
    first = next((view.host for view in snapshot.ranks if view.rank == 0), "")
    return bool(first) and all(view.host not in ("", first) for view in views)
