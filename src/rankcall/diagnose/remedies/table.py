"""What to do about each of the usual faults."""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from msgspec import structs

from rankcall.model.finding import Finding


class Remedy(Enum):
    # Ranks that fell out of step
    UNUSED_PARAMETERS = (
        "Pass `find_unused_parameters=True` to DDP (Trainer: `ddp_find_unused_parameters=True`; Lightning: "
        "`strategy='ddp_find_unused_parameters_true'`), or freeze the parameters that no step uses."
    )
    SKIPPED_MODULE = (
        "Run every sharded module on every rank, in the same order. Where a batch has nothing for a module, give it a "
        "dummy input and add its output, times 0, to the result."
    )
    GENERATION = (
        "Call `generate` on every rank, equally often, with `synced_gpus=True`: each step of a sharded model needs all "
        "ranks, also those whose text is finished."
    )
    EVALUATE_UNWRAPPED = (
        "To run the model on some ranks only, call `model.module` (or `accelerator.unwrap_model(model)`): DDP's own "
        "forward pass communicates, even under `no_grad`."
    )
    ONE_DTYPE = (
        "Cast the tensor to one dtype on every rank before the call, as with `.float()`. A NumPy number makes a "
        "float64 tensor, and a Python int an int64 one."
    )
    EQUAL_STEPS = (
        "Have every rank take the same number of steps. If the data may run out or a rank may stop early, decide it "
        "together before each step: all_reduce a flag with `op=ReduceOp.MIN`, and leave the loop when it is 0."
    )
    SAVE_ON_EVERY_RANK = (
        "Make that call on every rank, outside any `if` on the rank: saving gathers the state from all of them. Keep "
        "the `if` only around the writing of a file."
    )
    CALL_ON_EVERY_RANK = (
        "Have every rank make the same collective calls, in the same order and with tensors of one shape. Move them "
        "out of any `if` on the rank, also the hidden ones: a sharded save, a metric's `compute`, logging with "
        "`sync_dist=True`, and a forward pass through DDP (call `model.module` instead)."
    )
    SAME_PATH = (
        "Never skip a batch on one rank alone: all_reduce a flag, and skip it on every rank. If some batches leave "
        "parameters unused, pass `find_unused_parameters=True` to DDP."
    )
    TIDY_EXIT = "End the script with `dist.barrier()` and `dist.destroy_process_group()` on every rank."
    PAD_BEFORE_GATHER = (
        "Pad the tensors to one shape on every rank before gathering them (`pad_across_processes`), or use "
        "`all_gather_object`."
    )
    PREPARE_BEFOREHAND = (
        "Download and preprocess the data before the job, so that the ranks find it cached. Or raise the timeout: "
        "`init_process_group(timeout=...)`, Trainer's `ddp_timeout`, or Accelerate's `InitProcessGroupKwargs`."
    )
    LONGER_TIMEOUT = (
        "Share that work among the ranks, or raise the timeout: `init_process_group(timeout=...)`, Trainer's "
        "`ddp_timeout`, or Accelerate's `InitProcessGroupKwargs`."
    )
    NO_WORKERS = (
        "Try `num_workers=0`, which shows the line that waits. Slow storage stalls workers, and so does a lock that "
        "was held when they were forked."
    )
    NO_FORK = (
        'Start the workers without a fork: `DataLoader(..., multiprocessing_context="spawn")`, with the script\'s '
        'work under `if __name__ == "__main__":`. `num_workers=0` also gets round it.'
    )
    # Files
    WAIT_FOR_THE_WRITER = (
        "Call `dist.barrier()` (or `accelerator.wait_for_everyone()`) on every rank, after the writing and before the "
        "reading."
    )
    DAMAGED_FILE = (
        "The file is incomplete. If a rank of this job writes it, put `dist.barrier()` between the writing and the "
        "reading. If not, delete it and fetch it again, or use an earlier checkpoint."
    )
    FILE_ON_EVERY_NODE = (
        "Put the file on a file system that the nodes share, or make a copy on each node: write it on local rank 0 "
        "and not only on rank 0, and then call `dist.barrier()`."
    )
    MISSING_FILE = (
        "Correct the path, or create the file before the job needs it, where every node can read it. A relative path "
        "starts at the folder in which the launcher ran."
    )
    RACE_TO_CREATE = (
        "Create the folder with `exist_ok=True`, or on one rank followed by `dist.barrier()`. If an earlier run left "
        "it, choose another."
    )
    ONE_WRITER = (
        "Several ranks seem to rename or delete the same files. Let one rank do it, between two barriers. On storage "
        "that the nodes share, that is rank 0 and not each node's local rank 0 (Trainer: `save_on_each_node=False`)."
    )
    FILE_SYSTEM = (
        "The file system failed, or another node replaced the file. Check the mount, and keep caches that every rank "
        "writes (HF_HOME, TRITON_CACHE_DIR, TMPDIR) on a local disk."
    )
    BAD_SAMPLE = "A sample's file is missing or damaged. Print its path in the data set, and replace or drop it."
    BAD_JSON = (
        "Correct the JSON at the place that the message gives; a file with one record on each line must be read line "
        "by line. If a rank of this job writes the file, put `dist.barrier()` before the reading."
    )
    WEIGHTS_ONLY = (
        "From torch 2.6 on, `torch.load` refuses arbitrary objects. If you trust the file, pass `weights_only=False`, "
        "or set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1 where a library makes the call."
    )
    SAME_WORLD = (
        "Resume on as many ranks as saved the checkpoint, or convert it with DeepSpeed's `ds_to_universal.py`. "
        "`zero_to_fp32.py` gets the weights alone."
    )
    DOWNLOAD = (
        "A request to a server failed. Check this node's access to it (proxy, token, rate limit), or download the "
        "files beforehand and run offline (HF_HUB_OFFLINE=1)."
    )
    PERMISSION = "Give this user access to that path, or point the program at a folder that the user may write."
    MODEL_NOT_FOUND = (
        "Check the name or path of the model or data set. A gated or private one needs access and HF_TOKEN, and a "
        "node with no internet needs it downloaded beforehand."
    )
    CHECKPOINT_DIFFERS = (
        "Build the model with the settings that the checkpoint was saved with. Names that differ only by `module.` "
        "come from saving DDP's wrapper: save and load `model.module`."
    )
    # The environment
    INSTALL = (
        "Install the package that provides that module into the ranks' Python, on every node (`python -m pip install "
        "...`). For a module of your own project, put its folder on PYTHONPATH."
    )
    MISSING_PART = (
        "That package is there, but lacks this module. Install the version that the project asks for. If the package "
        "is your own, another of the same name may be hiding it."
    )
    MISSING_PROGRAM = "Install that program on every node, or put its folder on the ranks' PATH."
    MATCHING_VERSIONS = (
        "The code expects another version of that package than the one installed. Install the versions that the "
        "project asks for, on every node; `pip check` lists conflicts."
    )
    NEWER_TRANSFORMERS = "The model is newer than this Transformers. Upgrade `transformers` and `tokenizers`."
    NODE_DIFFERS = (
        "The first node's ranks did not fail so. Check that this node has the same files, code, packages and "
        "variables. If it has, the error is in what only these ranks do, at that line."
    )
    SIGNATURE = (
        "The call does not fit the function's arguments. If the caller or the function is a library's, install the "
        "versions that the project asks for, since arguments change between releases. If not, correct the call."
    )
    INSIDE_A_LIBRARY = (
        "The error arose inside a library. Check what your line passes to it. If that is right, the packages' versions "
        "probably do not fit each other: install those that the project asks for."
    )
    UNKNOWN_FLAG = (
        "Remove or correct the arguments that the message lists. If they come from the project's own examples, install "
        "the versions that those were written for."
    )
    NO_LIBUV = "Set USE_LIBUV=0, or pass `init_method='env://?use_libuv=False'`. On one GPU, start without a launcher."
    NO_NCCL = "Use the `gloo` backend. NCCL needs Linux and a CUDA build of torch."
    REBUILD = "Reinstall that compiled package in a build that matches this torch, this CUDA and this system."
    OLD_NCCL = (
        "The NCCL that was loaded is older than the one that this package was built for. Take other NCCL versions off "
        "LD_LIBRARY_PATH and LD_PRELOAD (a cluster's modules add them), or install the `nvidia-nccl` version that "
        "torch asks for; `pip check` names it."
    )
    OLD_CXX_LIBRARY = (
        "That code was built by a compiler newer than the libstdc++ that was loaded. Put that compiler's libstdc++ "
        "first on LD_LIBRARY_PATH (in conda, update `libstdcxx-ng`), or build it again with the system's own compiler. "
        "For an extension that torch builds, delete its folder under ~/.cache/torch_extensions first."
    )
    COMPILER = (
        "The compiler's own error is further up in the output. Provide a C++ compiler, ninja and a CUDA toolkit that "
        "matches `torch.version.cuda` (set CUDA_HOME), or install a prebuilt package."
    )
    CHILD_DIED = (
        "A worker process of this rank died. If it printed no error further up, the usual reason is lack of memory "
        "(`dmesg -T` shows that). Use fewer workers; with none (`num_workers=0`, `num_proc=None`), any error of theirs "
        "shows itself."
    )
    ACTOR_DIED = (
        "This error only reports that a worker of Ray's died. Its reason is in that worker's log, under "
        "/tmp/ray/session_latest/logs, or in `dmesg -T` if the kernel killed it."
    )
    TRACKER_LOGIN = "Set WANDB_API_KEY on every node, or run with WANDB_MODE=offline."
    TRACKER_DOWN = "Run with WANDB_MODE=offline and `wandb sync` later, and call `wandb.init` on one rank only."
    MAIN_GUARD = 'Put the script\'s work under `if __name__ == "__main__":`, since each spawned process imports it.'
    PICKLABLE = (
        "That object must be pickled to reach another process or a file. Define functions and classes at the top of a "
        "module, and open files and locks where they are used. For a data set, `num_workers=0` also gets round it."
    )
    MORE_THREADS = (
        "Use fewer workers and threads (`num_workers`, OMP_NUM_THREADS), or raise the limit on processes (`ulimit -u`, "
        "Docker `--pids-limit`)."
    )
    # GPUs
    CUDA_LIBRARY = (
        "cuDNN or cuBLAS failed to start. See in `nvidia-smi` whether the GPU is full, and lower the batch size if so. "
        "If not, take other CUDA and cuDNN versions off LD_LIBRARY_PATH. CUDA_LAUNCH_BLOCKING=1 shows a bad index."
    )
    NO_FLASH_ATTENTION = 'Turn FlashAttention off for this GPU or model (Transformers: `attn_implementation="sdpa"`).'
    SMALLER_KERNEL = "That Triton kernel is too large for this GPU. Lower its block sizes or `num_stages`."
    SERVER_MEMORY = (
        "Fit vLLM to the GPU memory that is free: adjust `gpu_memory_utilization` as the message says, lower "
        "`max_model_len`, or use more GPUs."
    )
    NO_COMPILE = (
        "`torch.compile` failed on this code. Run without it (TORCHDYNAMO_DISABLE=1): an error that remains is the "
        "code's own. If none does, keep that part out of the graph with `torch.compiler.disable` and no `fullgraph`."
    )
    NCCL_REASON = "Run again with NCCL_DEBUG=WARN: NCCL's first warning gives the reason."
    INDEX_TOO_LARGE = (
        "Check the indices: a label must be below the number of classes, and a token or position below the size of its "
        "embedding. After adding tokens, call `resize_token_embeddings`."
    )
    NO_DEVICE_MAP = (
        'Give each rank the whole model on its own GPU: drop `device_map="auto"`, or pass `device_map={"": '
        "local_rank}`. To spread one model over several GPUs, start one process, or use FSDP or ZeRO-3."
    )
    CPU_COLLECTIVE = (
        "NCCL takes only tensors on the GPU. Move this one to the rank's GPU first. If it must stay on the CPU, as "
        'with offloading, start the group with `backend="cpu:gloo,cuda:nccl"`.'
    )
    OFF_META = (
        "Some weights are still on the meta device, and have no data. Load without `device_map` and "
        "`low_cpu_mem_usage`, or call `to_empty(device=...)` and then load or initialise them."
    )
    CONTIGUOUS = "Call `.contiguous()` on that tensor first."
    OTHER_DTYPE = (
        "That operation lacks this dtype, on this device or in this torch. Check that the tensor is on the GPU, or "
        "cast it with `.float()` for that call. A gradient scaler is for fp16 only."
    )
    NOT_FINITE = (
        "The numbers became NaN or infinite. Train in bf16 or fp32 in place of fp16, lower the learning rate, clip the "
        "gradients, and look for a batch with no valid labels."
    )
    ASYNCHRONOUS_CUDA = (
        "Run again with CUDA_LAUNCH_BLOCKING=1, which makes the error appear at the line that caused it. If it always "
        "strikes the same GPU, at any line, suspect that GPU."
    )
    KERNEL_SIZE = (
        "A kernel was started with a size that CUDA refuses, which usually comes from an empty or a very large tensor. "
        "Run again with CUDA_LAUNCH_BLOCKING=1 to get the line, and print its inputs' shapes: look for a 0, or for a "
        "batch or a number of heads above 65,535."
    )
    INDEX_OUT_OF_RANGE = (
        "Check the indices: a label must be below the number of classes, and a token or position below the size of "
        "its embedding. Run again with CUDA_LAUNCH_BLOCKING=1 to get the line that failed."
    )
    BUILD_FOR_THIS_GPU = (
        "Install builds of torch and of its extensions that support this GPU: compare `torch.cuda.get_arch_list()` "
        "with `torch.cuda.get_device_capability()`."
    )
    NO_NVLS = (
        "Set NCCL_NVLS_ENABLE=0 to train without NVLink SHARP. To mend it, restart the node's Fabric Manager and reset "
        "its GPUs."
    )
    SAME_DEVICE = (
        "Move the model and each tensor to this rank's own device, `cuda:LOCAL_RANK`. Do not combine "
        '`device_map="auto"` with data-parallel ranks.'
    )
    CUDA_AFTER_FORK = (
        "Keep CUDA out of forked processes: move batches to the GPU in the training loop and not in the data set, or "
        "start the processes with the `spawn` method."
    )
    SAME_PRECISION = (
        "Cast the input to the dtype of the weights. `torch.autocast` around the call also does it, but not for "
        "float64."
    )
    FP32_WEIGHTS = "Keep the weights that are trained in float32 when fp16 mixed precision is on, or train in bf16."
    NO_BF16 = "No GPU that supports bfloat16 is visible. Train in fp16 or fp32, or on Ampere or later GPUs."
    LOSS_SCALE = "The gradients overflow at every loss scale. Train in bf16, or lower the learning rate."
    # Wrappers and groups
    THROUGH_MODULE = "Reach the model's own attributes through `model.module` (or `accelerator.unwrap_model(model)`)."
    MARKED_TWICE = (
        "Use gradient checkpointing with `use_reentrant=False` (Transformers: `gradient_checkpointing_kwargs="
        '{"use_reentrant": False}`), and use no parameter outside the wrapper\'s forward pass.'
    )
    NO_GROUP = "Call `init_process_group` before that line, and start the script with a launcher such as torchrun."
    GROUP_TWICE = "Call `init_process_group` only `if not dist.is_initialized()`: a library may have called it already."
    NOT_STATIC = (
        "Turn DDP's `static_graph` off: it needs every step to use the same parameters, with no `no_sync`. If some "
        "steps leave parameters unused, pass `find_unused_parameters=True`."
    )
    CHANGED_IN_PLACE = (
        "Replace the in-place operation (`+=`, `inplace=True`), which `torch.autograd.set_detect_anomaly(True)` finds. "
        "If the model runs twice before one backward pass, pass `broadcast_buffers=False` to DDP."
    )
    GRAPH_REUSED = "Call `.detach()` on any tensor that is kept from one step to the next, and call `backward` once."
    INFERENCE_TENSOR = (
        "A tensor made under `torch.inference_mode()`, such as a cache, was used in training. Use `torch.no_grad()` "
        "there instead, or clone the tensor."
    )
    RECOMPUTED_DIFFERS = (
        "A checkpointed layer ran differently the second time. Turn caches off (`use_cache=False`). Under ZeRO-3, use "
        "gradient checkpointing with `use_reentrant=True`."
    )
    GATHER_THE_WEIGHTS = (
        "Those weights are sharded at that moment. Call the wrapped model itself and not a part of it, or gather them "
        "first, on every rank: FSDP's `summon_full_params`, or `deepspeed.zero.GatheredParameters`. To save under "
        "ZeRO-3, set `stage3_gather_16bit_weights_on_model_save`."
    )
    UNIFORM_UNIT = (
        "FSDP flattens the weights that it wraps together. Cast the whole model, adapters included, to one dtype "
        "before wrapping it, and pass `use_orig_params=True` if some weights are frozen."
    )
    LAYER_TO_WRAP = (
        "Set `transformer_layer_cls_to_wrap` to the class of this model's own layers, as `print(model)` shows."
    )
    MIXED_DTENSOR = (
        "A sharded weight met a plain tensor. Shard the root model too, call it as `model(...)` and not by another "
        "method or part, and create the optimizer after sharding. `.full_tensor()` makes a DTensor plain."
    )
    NO_GRADIENT = (
        "Nothing that the loss depends on is trainable. Unfreeze some parameters; with gradient checkpointing and "
        "frozen embeddings, call `model.enable_input_require_grads()`."
    )
    # Data
    PAD_TOKEN = "Set `tokenizer.pad_token = tokenizer.eos_token`, and the model's `config.pad_token_id` to match."
    DROP_LAST = (
        "BatchNorm got a batch of one sample. Pass `drop_last=True`, with a batch size of 2 or more on each rank."
    )
    NO_SAMPLES = "The data set is empty. Check its path, and any filter that may have dropped every sample."
    SHAPES = (
        "Two tensors' shapes do not fit. Print them at that line, and compare the sizes in the message with the "
        "model's settings and the data's: sequence length, image size, classes, batch."
    )
    PAD_THE_BATCH = "Pad or crop the samples of a batch to one shape, in the data set or in a `collate_fn`."


class Advice(NamedTuple):
    remedy: Remedy
    evidence: Sequence[str] = ()  # What shows that this remedy is the one.


def advised(finding: Finding, advice: Advice | None) -> Finding:
    """The finding with the advice in place of its general fix."""
    return structs.replace(finding.noting(*advice.evidence), fix=advice.remedy.value) if advice else finding
