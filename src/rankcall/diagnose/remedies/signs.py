"""The messages that call for each remedy, in the words of CPython, torch, CUDA and the usual training libraries."""

import re

from rankcall.diagnose.remedies.table import Remedy

# A loader, `datasets.map` and a process pool, on losing a child process.
CHILD_DIED = r"\) exited unexpectedly|subprocesses has abruptly died|process pool was terminated abruptly"
_LIBRARIES = "torch|numpy|transformers|accelerate|deepspeed|peft|trl|datasets|triton|huggingface_hub|pyarrow|distutils"

# The first that matches wins.
_SIGNS = {
    # DDP and autograd
    Remedy.UNUSED_PARAMETERS: r"Expected to have finished reduction in the prior iteration"
    r"|LightningModule has parameters that were not used",
    Remedy.MARKED_TWICE: r"Expected to mark a variable ready only once|has already been reduced",
    Remedy.NOT_STATIC: r"Your training graph has changed in this iteration|expect_autograd_hooks_",
    Remedy.THROUGH_MODULE: r"'(?:Distributed)?DataParallel' object has no attribute",
    Remedy.NO_GRADIENT: r"element 0 of tensors does not require grad|optimizer got an empty parameter list"
    r"|doesn't have any parameter that requires a gradient|No inf checks were recorded",
    Remedy.CHANGED_IN_PLACE: r"has been modified by an inplace operation|is being modified inplace"
    r"|is being used in an in-place operation",
    Remedy.GRAPH_REUSED: r"Trying to backward through the graph a second time",
    Remedy.INFERENCE_TENSOR: r"Inference tensors cannot be saved for backward|Inplace update to inference tensor",
    Remedy.RECOMPUTED_DIFFERS: r"Recomputed values for the following tensors|different number of tensors was saved",
    # GPUs
    Remedy.INDEX_OUT_OF_RANGE: r"device-side assert triggered|\], thread: \[[\d,]+\] Assertion",
    Remedy.INDEX_TOO_LARGE: r"index out of range in self|Target -?\d+ is out of bounds",
    Remedy.BUILD_FOR_THIS_GPU: r"no kernel image is available|PTX was compiled with an unsupported toolchain"
    r"|error: invalid device function",
    Remedy.KERNEL_SIZE: r"(?:CUDA|HIP) error.*invalid configuration argument",
    Remedy.NO_NVLS: r"Failed to bind NVLink SHARP|transport/nvls\.cc",
    Remedy.ASYNCHRONOUS_CUDA: r"an illegal (?:memory access|instruction) was encountered|unspecified launch failure"
    r"|misaligned address|CUBLAS_STATUS_EXECUTION_FAILED|CUDNN_STATUS_EXECUTION_FAILED"
    r"|CUDA error: (?:unknown error|the launch timed out)|Memory access fault by GPU",
    Remedy.CUDA_LIBRARY: r"CU(?:BLAS|DNN|SOLVER)_STATUS_(?:NOT_INITIALIZED|INTERNAL_ERROR|SUBLIBRARY)"
    r"|Unable to find a valid cuDNN algorithm|unable to find an engine to execute|cuDNN version incompatibility",
    Remedy.NO_FLASH_ATTENTION: r"FlashAttention (?:\w+ )?only supports (?:Ampere|head dim)"
    r"|does not support Flash Attention",
    Remedy.SMALLER_KERNEL: r"out of resource: shared memory",
    Remedy.SERVER_MEMORY: r"No available memory for the cache blocks|is less than desired GPU memory utilization"
    r"|larger than the maximum number of tokens that can be stored in KV cache|larger than the available KV cache",
    # Packages
    Remedy.OLD_NCCL: r"undefined symbol: nccl[A-Z]",
    Remedy.OLD_CXX_LIBRARY: r"version `(?:GLIBCXX|CXXABI)\w*_[\d.]+' not found|undefined symbol: _Z(?:T[VIT])?N?K?St",
    Remedy.REBUILD: r"undefined symbol: |version `GLIBC_[\d.]+' not found"
    r"|\.so[.\d]*: cannot open shared object file|numpy\.dtype size changed|DLL load failed"
    r"|operator torchvision::\w+ does not exist|CUDA Setup failed despite|multiarray failed to import",
    Remedy.COMPILER: r"Error building extension|Ninja is required|CUDA_HOME (?:does not exist|environment variable)"
    r"|CUDAMismatchException|Failed to find C compiler|has no attribute 'ds_opt_adam'|Unable to JIT load the"
    r"|Command '\['(?:ninja|\S*/(?:gcc|cc)|which', 'c\+\+)'|No such file or directory: '\S*nvcc'|InvalidCxxCompiler",
    Remedy.MISSING_PART: r"No module named '\w+\.[\w.]+'",
    Remedy.INSTALL: r"^(?:ModuleNotFoundError|importlib\.metadata\.PackageNotFoundError)\b|No module named "
    r"|library but it was not found in your environment|seems to be not installed|doesn't seem to be installed"
    r"|^ImportError: .*pip install",
    Remedy.MATCHING_VERSIONS: r"^ImportError: cannot import name(?!.*circular import)|but found \S+==\d"
    rf"|^AttributeError: module '(?:{_LIBRARIES})[\w.]*' has no attribute|Descriptors can ?not be created directly"
    r"|Numpy is not available|no_sync context manager is incompatible with gradient partitioning",
    Remedy.NEWER_TRANSFORMERS: r"Transformers does not recognize this architecture|`rope_scaling` must be a dictionary"
    r"|Tokenizer class \w+ does not exist|did not match any variant of untagged enum",
    Remedy.NO_LIBUV: r"use_libuv was requested but PyTorch was buil[dt] without",
    Remedy.NO_NCCL: r"Distributed package doesn't have NCCL built in",
    # Files
    Remedy.WEIGHTS_ONLY: r"Weights only load failed",
    Remedy.MODEL_NOT_FOUND: r"GatedRepoError|RepositoryNotFoundError|HFValidationError|LocalEntryNotFoundError"
    r"|DatasetNotFoundError|is not a local folder and is not a valid model|couldn't connect to 'https://"
    r"|does not appear to have a file named|Error no file named|Can't load (?:the )?\w+ (?:for|of) '|gated repo"
    r"|Incorrect path_or_model_id|Can't find 'adapter_config\.json'|Couldn't find (?:a dataset script|any data file)",
    Remedy.DAMAGED_FILE: r"PytorchStreamReader failed|MetadataIncompleteBuffer|HeaderTooSmall|InvalidHeader"
    r"|incomplete metadata|header too (?:small|large)|HeaderTooLarge|pickle data was truncated"
    r"|EOFError: Ran out of input|invalid load key|BadZipFile|Parquet magic bytes not found",
    Remedy.BAD_SAMPLE: r"UnidentifiedImageError|image file is truncated|!_?s(?:rc|size)\.empty\(\)|DECORDError",
    Remedy.BAD_JSON: r"^[\w.]*JSONDecodeError\b|JSON parse error",
    Remedy.GATHER_THE_WEIGHTS: r"'weight' must be 2-D|weight should have at least three dimensions"
    r"|out of bounds for storage of size 0|its data is not allocated yet|size mismatch.*torch\.Size\(\[0\]\)",
    Remedy.CHECKPOINT_DIFFERS: r"Error\(s\) in loading state_dict|Missing key in checkpoint state_dict"
    r"|loaded state dict (?:contains a parameter group that doesn't match|has a different number of parameter groups)",
    Remedy.SAME_WORLD: r"The checkpoint being loaded used a DP world size of",
    Remedy.MISSING_FILE: r"^FileNotFoundError\b|^\w+Error: .*No such file or directory|can't open file '"
    r"|Expected a string path to an existing deepspeed config|Can't find a valid checkpoint at",
    Remedy.RACE_TO_CREATE: r"^FileExistsError\b",
    Remedy.ONE_WRITER: r"\[Errno 39\] Directory not empty",
    Remedy.FILE_SYSTEM: r"Stale file handle|\[Errno 5\] Input/output error|Transport endpoint is not connected"
    r"|No locks available|Cannot send after transport endpoint shutdown",
    Remedy.PERMISSION: r"^PermissionError: \[Errno 13\]|Read-only file system",
    # Processes and services
    Remedy.MAIN_GUARD: r"before the\s+current process has finished its bootstrapping phase",
    Remedy.PICKLABLE: r"Can't (?:pickle|get) local object|Can't pickle <|cannot pickle '",
    Remedy.CHILD_DIED: rf"{CHILD_DIED}|is killed by signal: (?:Segmentation|Aborted|Floating|Illegal)",
    Remedy.ACTOR_DIED: r"ray\.exceptions\.(?:ActorDied|ActorUnavailable|RayActor|WorkerCrashed)Error",
    Remedy.MORE_THREADS: r"can't start new thread|^BlockingIOError: \[Errno 11\]|Thread creation failed",
    Remedy.TRACKER_LOGIN: r"^wandb\.[\w.]*errors\.[\w.]+: .*(?:api_key not configured|No API key configured|401)",
    Remedy.TRACKER_DOWN: r"^wandb\.[\w.]*(?:CommError|ServiceStart\w+Error)|Error communicating with wandb process",
    Remedy.DOWNLOAD: r"^(?:requests|urllib3)\.exceptions\.|^urllib\.error\.|^httpx\.\w+(?:Error|Timeout)"
    r"|HfHubHTTPError|Couldn't reach '",
    Remedy.NO_GROUP: r"Default process group has not been initialized",
    Remedy.TIDY_EXIT: r"terminate called without an active exception",  # A thread that nothing joined.
    Remedy.GROUP_TWICE: r"trying to initialize the default process group twice",
    # Devices and types
    Remedy.NO_DEVICE_MAP: r"You can't train a model that has been loaded (?:with `device_map|in 8-bit)"
    r"|device_ids and output_device arguments only work with|input module must be on the same type of devices",
    Remedy.CPU_COLLECTIVE: r"No backend type associated with device type|Tensors must be CUDA and dense",
    Remedy.SAME_DEVICE: r"Expected all tensors to be on the same device"
    r"|Input type \((?:torch\.\w+Tensor|CPU\w+)\) and \w+ type \((?:torch\.cuda|CUDA)"
    r"|Input type \((?:torch\.cuda\.|CUDA)\w+\) and \w+ type \((?:torch\.\w+Tensor|CPU\w+)\)"
    r"|indices should be either on cpu or on the same device|must have its parameters and buffers on device"
    r"|Inconsistent compute device and `device_id`|Tensors of the same index must be on the same device",
    Remedy.OFF_META: r"Cannot copy out of meta tensor|cannot be called on meta tensors",
    Remedy.CUDA_AFTER_FORK: r"Cannot re-initialize CUDA in forked subprocess|CUDA error: initialization error",
    Remedy.CONTIGUOUS: r"Tensors must be contiguous|view size is not compatible with input tensor's size",
    Remedy.FP32_WEIGHTS: r"Attempting to unscale FP16 gradients",
    Remedy.SAME_PRECISION: r"expected scalar type (?:Half|Float|BFloat16) but found (?:Half|Float|BFloat16|Double)"
    r"|mat1 and mat2 (?:must|to) have the same dtype|Input type \(.*\) and (?:bias|weight) type \(.*\) should be the"
    r"|Found dtype (?:Half|Float|BFloat16|Double) but expected|FlashAttention only support fp16"
    r"|Expected query, key, and value to have the same dtype",
    Remedy.NO_BF16: r"Your setup doesn't support bf16|Current CUDA Device does not support bfloat16"
    r"|Bfloat16 is only supported on GPUs with",
    Remedy.OTHER_DTYPE: r"not implemented for '(?:Half|BFloat16)'|Got unsupported ScalarType BFloat16",
    Remedy.LOSS_SCALE: r"Current loss scale already at minimum|Minimum loss scale reached",
    Remedy.NOT_FINITE: r"probability tensor contains either|^FloatingPointError\b|returned nan values in its"
    r"|found NaN in local|for gradients from `parameters` is non-finite|Input contains NaN",
    # Sharding
    Remedy.UNIFORM_UNIT: r"Must flatten tensors with uniform|FSDP expects uniform original parameter dtype",
    Remedy.LAYER_TO_WRAP: r"Could not find the transformer layer class",
    Remedy.MIXED_DTENSOR: r"got mixed torch\.Tensor and DTensor",
    Remedy.SKIPPED_MODULE: r"still have inflight params|Cannot partition a param in flight|tracing error at step",
    # Data
    Remedy.PAD_THE_BATCH: r"stack expects each tensor to be equal size|each element in list of batch should be"
    r"|Unable to create tensor, you should probably activate|Trying to resize storage that is not resizable",
    Remedy.PAD_TOKEN: r"tokenizer does not have a padding token|if no padding token is defined",
    Remedy.DROP_LAST: r"Expected more than 1 value per channel when training",
    Remedy.NO_SAMPLES: r"but got num_samples=0",
    Remedy.SHAPES: r"The (?:expanded )?size of (?:tensor a|the tensor) \(\w+\) must match|shapes cannot be multiplied"
    r"|is invalid for input of size|Sizes of tensors must match|to match target batch_size|channels, but got",
    # General signs come last, since they may only wrap one of the above.
    Remedy.UNKNOWN_FLAG: r"Some (?:specified arguments|keys) are not used by the HfArgumentParser",
    Remedy.SIGNATURE: r"^TypeError: .*(?:got an unexpected keyword argument|required (?:positional|keyword-only) arg"
    r"|positional arguments? but \d+ w|got multiple values for)",
    Remedy.NO_COMPILE: r"^torch\._(?:dynamo|inductor)\.exc\.",
    Remedy.NCCL_REASON: r"NCCL error(?: in)?: ",
}
_COMPILED = {remedy: re.compile(sign, re.MULTILINE) for remedy, sign in _SIGNS.items()}


def remedy_for(error: str) -> Remedy | None:
    return next((remedy for remedy, sign in _COMPILED.items() if sign.search(error)), None)
