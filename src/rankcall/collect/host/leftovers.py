"""What earlier runs have left on this host. Nothing here removes or signals anything."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping

from rankcall.collect.host.resources import entries, read
from rankcall.model.hosts import Leftover, Lock

_OWN_NETWORK = "/proc/self/ns/net"
_LOCAL_FILE_SYSTEMS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay"}
# In a container, process 1 may be the launcher itself, and then its children are no orphans.
_LAUNCHERS = ("python", "torchrun", "accelerate", "deepspeed", "rankcall", "pt_elastic", "mpirun", "orted", "slurm")


def unheld_locks(environ: Mapping[str, str]) -> list[Lock]:
    """Build locks of torch's C++ extensions. The builder holds its lock open; all others wait until it is gone."""
    if own := environ.get("TORCH_EXTENSIONS_DIR"):
        roots = [own]
    else:
        cache = (environ.get("XDG_CACHE_HOME") or f"{environ.get('HOME', '')}/.cache") + "/torch_extensions"
        roots = [f"{cache}/{build}" for build in entries(cache)]
    paths = [path for root in roots for name in entries(root) if os.path.isfile(path := f"{root}/{name}/lock")]
    held = set(_open_files()) if paths else set()
    locks = []
    for path in paths:
        with contextlib.suppress(FileNotFoundError):  # A build has just ended.
            if os.path.realpath(path) not in held:
                status = os.stat(path)
                locks.append(Lock(path, time.time() - status.st_mtime, not _is_local(status.st_dev)))
    return locks


def leftover_ranks() -> list[Leftover] | None:
    """This user's processes that have torch loaded and a rank's variables, and have lost their parent.

    None without /proc.
    """
    if not os.path.exists(_OWN_NETWORK):
        return None
    processes = dict(_processes())
    adopters = {
        pid
        for pid, (name, _) in processes.items()
        if name == "systemd" or (pid == 1 and not name.startswith(_LAUNCHERS))
    }
    orphans = {pid for pid, (_, parent) in processes.items() if parent in adopters} - {os.getpid(), os.getppid()}
    return [Leftover(pid, processes[pid][0]) for pid in sorted(orphans) if _is_our_rank(pid)]


def _processes() -> Iterator[tuple[int, tuple[str, int]]]:
    """Each process's name and parent. A large host has thousands, so this is as few system calls as can be."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            name, _, rest = file.read(256).partition(b"(")[2].rpartition(b")")
            yield int(pid), (name.decode(errors="replace"), int(rest.split()[1]))


def _is_our_rank(pid: int) -> bool:
    try:
        # Another network namespace is another container: it holds none of our ports, and belongs to some other job.
        if os.stat(f"/proc/{pid}").st_uid != os.getuid() or not os.path.samefile(f"/proc/{pid}/ns/net", _OWN_NETWORK):
            return False
    except OSError:
        return False
    variables = "\0" + read(f"/proc/{pid}/environ")
    if "\0LOCAL_RANK=" not in variables or "\0WORLD_SIZE=" not in variables:
        return False
    # What a rank starts has its variables too, and an upload may be meant to outlive the job.
    return "/libtorch" in read(f"/proc/{pid}/maps")


def _open_files() -> Iterator[str]:
    for pid in filter(str.isdigit, entries("/proc")):
        for number in entries(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                yield os.readlink(f"/proc/{pid}/fd/{number}")


def _is_local(device: int) -> bool:
    number = f"{os.major(device)}:{os.minor(device)}"
    mounts = [line for line in read("/proc/self/mountinfo").splitlines() if line.split()[2] == number]
    return any(line.partition(" - ")[2].split()[0] in _LOCAL_FILE_SYSTEMS for line in mounts)
