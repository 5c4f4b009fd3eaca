"""Fixes that are the same whether a risk is seen beforehand or a rank has died of it."""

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
