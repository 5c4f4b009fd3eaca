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
        "Correct the path, or create the file before the job needs it. A relative path starts at the folder in which "
        "the launcher ran."
    )
    RACE_TO_CREATE = (
        "Create the folder with `exist_ok=True`, or on one rank followed by `dist.barrier()`. If an earlier run left "
        "it, choose another."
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
    REBUILD = "Reinstall that compiled package in a build that matches this torch, this CUDA and this system."
    COMPILER = (
        "The compiler's own error is further up in the output. Provide a C++ compiler, ninja and a CUDA toolkit that "
        "matches `torch.version.cuda` (set CUDA_HOME), or install a prebuilt package."
    )
    CHILD_DIED = (
        "A worker process of this rank died, most often for lack of memory (`dmesg -T` shows that). Use fewer workers; "
        "with none (`num_workers=0`, `num_proc=None`), any error of theirs shows itself."
    )
    ACTOR_DIED = (
        "This error only reports that a worker of Ray's died. Its reason is in that worker's log, under "
        "/tmp/ray/session_latest/logs, or in `dmesg -T` if the kernel killed it."
    )
    TRACKER_LOGIN = "Set WANDB_API_KEY on every node, or run with WANDB_MODE=offline."
    # GPUs
    ASYNCHRONOUS_CUDA = (
        "Run again with CUDA_LAUNCH_BLOCKING=1, which makes the error appear at the line that caused it. If it always "
        "strikes the same GPU, at any line, suspect that GPU."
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
    SAME_PRECISION = "Cast the input to the dtype of the weights, or run that call under `torch.autocast`."
    FP32_WEIGHTS = "Keep the weights that are trained in float32 when fp16 mixed precision is on, or train in bf16."
    NO_BF16 = "These GPUs do not support bfloat16. Train in fp16 or fp32, or on Ampere or later GPUs."
    LOSS_SCALE = "The gradients overflow at every loss scale. Train in bf16, or lower the learning rate."
    # Wrappers and groups
    THROUGH_MODULE = "Reach the model's own attributes through `model.module` (or `accelerator.unwrap_model(model)`)."
    MARKED_TWICE = (
        "Use gradient checkpointing with `use_reentrant=False` (Transformers: `gradient_checkpointing_kwargs="
        '{"use_reentrant": False}`), and use no parameter outside the wrapper\'s forward pass.'
    )
    NO_GROUP = "Call `init_process_group` before that line, and start the script with a launcher such as torchrun."
    NO_GRADIENT = (
        "Nothing that the loss depends on is trainable. Unfreeze some parameters; with gradient checkpointing and "
        "frozen embeddings, call `model.enable_input_require_grads()`."
    )
    PAD_THE_BATCH = "Pad or crop the samples of a batch to one shape, in the data set or in a `collate_fn`."


class Advice(NamedTuple):
    remedy: Remedy
    evidence: Sequence[str] = ()  # What shows that this remedy is the one.


def advised(finding: Finding, advice: Advice | None) -> Finding:
    """The finding with the advice in place of its general fix."""
    return structs.replace(finding.noting(*advice.evidence), fix=advice.remedy.value) if advice else finding
