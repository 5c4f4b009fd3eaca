"""Whether a node's GPUs fit its ranks."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from rankcall.diagnose import fixes
from rankcall.diagnose.host.risks import risk
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import Finding, Severity
from rankcall.model.gpus import Gpu, GpuFacts
from rankcall.model.hosts import PciFacts, Result, not_checked
from rankcall.model.request import Request

TAKEN = 0.2  # A GPU with more than this share of its memory in use has another job on it, and not just a desktop.


def gpus(facts: GpuFacts | None, request: Request, ranks: int, environ: Mapping[str, str], cuda: str) -> Result:
    """`ranks` counts this node's; `cuda` is the version that torch was built for, if known."""
    if request.device == "cpu":
        return not_checked("the job runs on CPU")
    if facts is None:
        return not_checked("no NVIDIA driver")
    if facts.trouble:
        fix = "See what `nvidia-smi` says. After a driver update, the node needs a reboot."
        silent = risk(Code.GPU_UNAVAILABLE, "the GPU driver does not answer", [f"{facts.trouble}."], fix, likely=True)
        return Result(facts.trouble, [silent], checked=False)
    if any(gpu.mig for gpu in facts.visible):
        return not_checked("MIG is on")
    findings = [
        *_count(facts, request, request.share.count if request.share else ranks, environ),
        *_old_driver(facts, cuda),
        *_taken(in_use(facts, request, ranks), environ),
    ]
    names = Counter(gpu.name for gpu in facts.visible)
    visible = ", ".join(f"{count} x {name}" for name, count in names.items()) or "none"
    return Result(f"{visible} for {words.counted(ranks, 'rank')}; driver {facts.driver}", findings)


def in_use(facts: GpuFacts, request: Request, ranks: int) -> Sequence[Gpu]:
    """The GPUs of this agent's ranks. A scheduler may start an agent for each GPU, all of which see every GPU."""
    first = request.share.index if request.share else 0
    return facts.visible[first : first + ranks]


def ranks_may_share(settings: Mapping[str, str]) -> bool:
    """From release 2.30, NCCL can be told to accept several ranks on one GPU."""
    return settings.get("NCCL_MULTI_RANK_GPU_ENABLE", "0") not in ("", "0")


def _count(facts: GpuFacts, request: Request, ranks: int, environ: Mapping[str, str]) -> Iterator[Finding]:
    have, wanted = len(facts.visible), environ.get("CUDA_VISIBLE_DEVICES")
    evidence = [f"NVML counts {words.counted(len(facts.present), 'GPU')}."]
    evidence += [f"GPU {gpu.index} does not answer: {gpu.fault}." for gpu in facts.present if gpu.fault]
    evidence += [] if wanted is None else [f"CUDA_VISIBLE_DEVICES is '{wanted[:200]}'."]
    unsure = request.device == "any"  # Under torchrun the script may run on CPU, or share GPUs by design.
    entries = [entry.strip() for entry in (wanted or "").split(",")]
    if not have and len(set(entries)) < len(entries):
        evidence.append("CUDA takes such a list for an empty one.")
        yield risk(Code.GPU_DUPLICATE, "CUDA_VISIBLE_DEVICES names a GPU twice", evidence, "Name each GPU once.")
    elif not have and not (unsure and wanted in ("", "-1")):
        fix = "Check CUDA_VISIBLE_DEVICES and `nvidia-smi`. Docker needs `--gpus all`; Slurm, `--gpus-per-node`."
        yield risk(Code.GPU_UNAVAILABLE, "no GPU is visible", evidence, fix, likely=unsure)
    elif 0 < have < ranks and not ranks_may_share(environ):
        evidence.append("The ranks beyond the last GPU would fail, or share one, which NCCL refuses.")
        summary = f"{ranks} ranks have only {words.counted(have, 'GPU')}"
        yield risk(Code.GPU_UNAVAILABLE, summary, evidence, fixes.ONE_GPU_EACH, likely=unsure)
    elif have > ranks:
        yield _idle(request, have, ranks)


def _idle(request: Request, have: int, ranks: int) -> Finding:
    nodes, world = request.shape.nodes.value, request.shape.world
    if world and nodes > 1:
        evidence = [f"num_processes is {world}: that is the total over all {nodes} nodes, not the count for each."]
        fix = f"To use every GPU, set num_processes to {have * nodes}."
    else:
        evidence, fix = [], f"To use every GPU, start {have} ranks on each node."
    summary = f"{have - ranks} of {have} GPUs will have no rank"
    return risk(Code.GPU_IDLE, summary, evidence, fix).at(Severity.NOTE)


def _old_driver(facts: GpuFacts, cuda: str) -> Iterator[Finding]:
    # Within one major release of CUDA an older driver will do. Across releases it takes the cuda-compat package.
    if cuda and facts.cuda and int(cuda.partition(".")[0]) > facts.cuda // 1000:
        newest = f"{facts.cuda // 1000}.{facts.cuda % 1000 // 10}"
        evidence = [f"Driver {facts.driver} supports CUDA up to {newest}; torch is built for CUDA {cuda}."]
        fix = f"Update the driver, or install a torch that is built for CUDA {facts.cuda // 1000}."
        yield risk(Code.GPU_UNAVAILABLE, "the GPU driver is too old for torch", evidence, fix, likely=True)


def _taken(used: Sequence[Gpu], environ: Mapping[str, str]) -> Iterator[Finding]:
    # In a container the driver cannot name an MPS server that runs outside, but the clients are told where it is.
    mps = "CUDA_MPS_PIPE_DIRECTORY" in environ
    if evidence := [f"GPU {gpu.index} {why}." for gpu in used if (why := _why_taken(gpu, mps or gpu.mps))]:
        fix = "See `nvidia-smi`. End the other process, or choose free GPUs with CUDA_VISIBLE_DEVICES."
        yield risk(Code.GPU_UNAVAILABLE, "a GPU of this job is taken", evidence, fix, likely=True)


def _why_taken(gpu: Gpu, under_mps: bool) -> str:
    holders = f" by process {words.listing([str(pid) for pid in gpu.processes])}" if gpu.processes else ""
    if gpu.mode == "prohibited":
        return "is in the compute mode that admits no process"
    if gpu.mode == "exclusive" and gpu.processes and not under_mps:
        return f"admits one process, and is held{holders}"
    if gpu.memory and gpu.used > TAKEN * gpu.memory:
        return f"has {words.size(gpu.used)} of {words.size(gpu.memory)} in use{holders}"
    return ""


def peer_to_peer(facts: PciFacts | None) -> Result:
    """ACS and the IOMMU break direct transfers on some boards and not on others, so this is only ever a note."""
    if facts is None:
        return not_checked("/sys does not show the GPUs")
    evidence = [f"ACS redirects peer traffic at {words.listing(facts.redirecting)}."] if facts.redirecting else []
    evidence += [f"The IOMMU translates for {words.listing(facts.translated)}."] if facts.translated else []
    if not evidence:
        return Result("no ACS redirection or IOMMU") if facts.complete else not_checked("reading ACS needs root")
    fix = (
        "`rankcall test` shows whether they are. If so, turn off ACS in the firmware and boot with `iommu=pt`; "
        "until then, set NCCL_P2P_DISABLE=1."
    )
    evidence.append("Transfers over NVLink are not affected.")
    finding = risk(Code.GPU_P2P_BROKEN, "PCI transfers between GPUs may be broken", evidence, fix, likely=True)
    return Result(evidence[0].removesuffix("."), [finding.at(Severity.NOTE)])
