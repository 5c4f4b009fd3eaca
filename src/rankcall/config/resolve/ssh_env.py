"""Which variables go along to the other hosts over ssh."""

import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from rankcall.config.errors import ignored, invalid, tolerated
from rankcall.config.resolve.job import Job
from rankcall.config.settings import Given
from rankcall.config.sources.text_file import read_text
from rankcall.model.request import VARIABLE_REFERENCE
from rankcall.model.words import listing

# DeepSpeed's own prefixes, then those of the libraries that a training job is configured through.
NEEDED = (
    "NCCL*", "PYTHON*", "MV2*", "UCX*", "MLFLOW*", "DS_*", "DEEPSPEED_*", "RANKCALL_*", "TORCH_*", "PYTORCH_*",
    "TORCHINDUCTOR_*", "TORCHDYNAMO_*", "GLOO_*", "FI_*", "OMP_*", "MKL_*", "CUBLAS_*", "CUDNN_*",
    "CUDA_LAUNCH_BLOCKING", "CUDA_DEVICE_*", "CUDA_MODULE_LOADING", "ACCELERATE_*", "FSDP_*", "PARALLELISM_CONFIG_*",
    "HF_*", "HUGGINGFACE_*", "HUGGING_FACE_*", "TRANSFORMERS_*", "TOKENIZERS_*", "WANDB_*", "COMET_*", "CLEARML_*",
    "NEPTUNE_*",
)  # fmt: skip
# What describes the host that it is set on. Only its exact name, given to --forward_env, makes one travel.
PER_HOST = (
    "HOSTNAME", "HOST", "HOST_IP", "NODE_NAME", "NODE_IP", "POD_*", "MY_POD_*", "*_POD_IP", "*_POD_NAME",
    "*_VISIBLE_DEVICES", "*_VISIBLE_CORES", "*_VISIBLE_MODULES", "ZE_AFFINITY_MASK", "NCCL_HOSTID", "SSH_*", "DISPLAY",
    "RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "PET_*", "SLURM_*", "SLURMD_*", "OMPI_*", "PMI_*", "PMIX_*",
    "JOB_COMPLETION_INDEX", "RANKCALL_HOSTS", "PBS_NODENUM", "PBS_VNODENUM", "PBS_TASKNUM", "PBS_NODEFILE",
)  # fmt: skip
OF_THIS_LOGIN = ("TMPDIR", "XDG_RUNTIME_DIR", "KRB5CCNAME")  # They name files that only this host has.
_ASSIGNMENT = re.compile(r"(?:export\s+)?([A-Za-z_]\w*)\s*=\s*(.*)", re.ASCII)


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


HostSource = Literal["hosts", "hostfile", "scheduler"]


class Forwarded(NamedTuple):
    variables: dict[str, str]
    expanded: list[str]


def forwarded_variables(job: Job, source: HostSource) -> Forwarded:
    """`source` is what named the hosts."""
    given, environ = job.given, job.environ
    named = given["forward_env"] or ()
    needed: tuple[str, ...] = NEEDED
    if source == "scheduler":  # As under srun, every node gets the modules and variables of the batch script.
        needed = ("*",)
        environ = {name: value for name, value in environ.items() if name not in OF_THIS_LOGIN or name in named}
    elif source == "hostfile" and job.follows_accelerate:  # Accelerate forwards everything, so jobs may need these.
        needed = (*NEEDED, "PATH", "LD_LIBRARY_PATH", "CUDA_HOME")
    variables = {
        name: value
        for name, value in environ.items()
        if name in named or (_matches(name, (*needed, *named)) and not _matches(name, PER_HOST))
    }
    if unset := [name for name in named if not any(fnmatchcase(present, name) for present in environ)]:
        given.warn(ignored(f"--forward_env names {listing(unset)}, which is not set here", "Export it first."))
    if "AISC_JOB_NAME" in environ:  # On Azure's AISC each node sets its own, and DeepSpeed leaves them alone.
        variables = {name: value for name, value in variables.items() if name not in ("NCCL_IB_HCA", "UCX_NET_DEVICES")}
    expanded: dict[str, bool] = {}
    if source == "hostfile":
        file_name = environ.get("DS_ENV_FILE", ".deepspeed_env")
        paths = (os.path.join(folder, file_name) for folder in (environ.get("HOME", os.path.expanduser("~")), "."))
        for path in {os.path.abspath(path): path for path in paths if os.path.isfile(path)}.values():
            for name, written in read_env_file(path, given).items():
                variables[name] = written[1:-1] if re.fullmatch(r"""(["']).*\1""", written) else written
                # DeepSpeed has each host's shell export the line, so `PATH=/opt/bin:$PATH` works.
                expanded[name] = not written.startswith("'") and VARIABLE_REFERENCE.search(written) is not None
    return Forwarded(variables, [name for name in expanded if expanded[name]])


def read_env_file(path: str, given: Given) -> dict[str, str]:
    """`.deepspeed_env`. Accelerate appends a host's whole environment to it, so per-host names are left out."""
    variables = {}
    for number, written in enumerate(read_text(path, "the environment file").splitlines(), 1):
        if not (line := written.strip()) or line.startswith("#"):
            continue
        if found := _ASSIGNMENT.fullmatch(line):
            variables[found[1]] = found[2]
        else:  # The line is not quoted: it may be a secret.
            given.warn(
                tolerated(invalid(f"{path}:{number} is not NAME=VALUE, and is skipped", "Correct or delete it."))
            )
    if staying := [name for name in variables if _matches(name, PER_HOST)]:
        summary = f"{listing(staying)} in {path} would give every host one host's value, and stays behind"
        given.warn(ignored(summary, "Delete it there. To send it all the same, export it and use --forward_env."))
    return {name: value for name, value in variables.items() if not _matches(name, PER_HOST)}
