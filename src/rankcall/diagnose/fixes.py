"""Fixes that are the same whether a cause is seen by preflight, in a live job or in a log."""

SHM = (
    "Docker: `--shm-size=8g` or `--ipc=host`. Kubernetes: mount an emptyDir with `medium: Memory` at /dev/shm. "
    "On a plain host: `mount -o remount,size=8G /dev/shm`."
)
MEMLOCK = (
    "Run `ulimit -l unlimited` before the launch. Docker: `--ulimit memlock=-1`. Kubernetes: add the IPC_LOCK "
    "capability. Slurm: set LimitMEMLOCK=infinity for slurmd, and use `srun --propagate=NONE`."
)
OPEN_FILES = "Run `ulimit -n 65536` before the launch. Docker: `--ulimit nofile=65536`."
DISK = "Free some room (see `df -h` and `df -i`), or point the output folder, TMPDIR and HF_HOME at a larger disk."
ONE_GPU_EACH = (
    "Start no more ranks on a node than it has visible GPUs, and give each rank its own: "
    '`torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))`.'
)
SAME_SOFTWARE = "Install the same versions on every node, or run them all from one image or environment."
ONE_NETWORK = (
    "Put the nodes on one network: start containers with `--network=host` (Kubernetes: one pod network, or "
    "hostNetwork), or join the hosts by a VPN and name its interface in GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME."
)
CORRUPTION = "Do not train on this path. Check its adapters, cables, switches and memory, and offloads (`ethtool -K`)."
SAME_MODEL = (
    "Build the same model on every rank. Look for a size, a type, a frozen layer or a checkpoint that depends on the "
    "rank or on its share of the data, such as a vocabulary or a count of labels."
)
HOST_MEMORY = (
    "Use fewer loader workers or ranks on a node, load the model on one rank only or in shards, or raise the limit "
    "(Docker `--memory`, Slurm `--mem`, Kubernetes `limits.memory`)."
)
ANOTHER_PORT = "Choose another port on every node (--main_process_port, --master_port), or end what holds this one."
RDMA = (
    "Set NCCL_IB_HCA, and on RoCE NCCL_IB_GID_INDEX, to an adapter and a GID that the nodes share, with equal MTUs: "
    "`rankcall check` lists them. NCCL_IB_DISABLE=1 trains over TCP meanwhile, more slowly."
)
TRY_THE_LINKS = "Run `rankcall test` with the job's flags on every node: it tries each link and GPU pair."
CHECK_THE_NODES = "Run `rankcall check` with the job's flags on every node: it checks their settings, hosts and paths."
NO_P2P = f"{TRY_THE_LINKS} NCCL_P2P_DISABLE=1 gets round a broken pair, more slowly."


def choose_interface(variable: str) -> str:
    return f"Set {variable} on every node to the interface that the nodes share; `ip -brief address` lists them."
