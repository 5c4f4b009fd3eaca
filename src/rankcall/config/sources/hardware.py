"""What can be told of this host's processors in a millisecond, without a driver or torch."""

import contextlib
import glob
import os
import re
import sys

ROOT = "/"
# Each kind of accelerator by its device files, and the variable that picks among them. ROCm honours CUDA's.
_KINDS = (
    ("nvidia*", "CUDA_VISIBLE_DEVICES"),
    ("dxg", "CUDA_VISIBLE_DEVICES"),
    ("kfd", "CUDA_VISIBLE_DEVICES"),
    ("davinci*", "ASCEND_RT_VISIBLE_DEVICES"),
    ("cambricon*", "MLU_VISIBLE_DEVICES"),
    ("mtgpu*", "MUSA_VISIBLE_DEVICES"),
    ("neuron*", "NEURON_RT_VISIBLE_CORES"),
    ("accel*", "HABANA_VISIBLE_MODULES"),
    ("dri/renderD*", "ZE_AFFINITY_MASK"),
)
_PCI_CLASSES = ("0x0302", "0x0380", "0x0b40", "0x12")  # 3D and display controllers, co-processors, accelerators.


def visible_devices_variable() -> str | None:
    return next((variable for files, variable in _KINDS if glob.glob(os.path.join(ROOT, "dev", files))), None)


def has_only_cpus() -> bool:
    """True only where there is no sign of an accelerator of any make."""
    if sys.platform != "linux" or visible_devices_variable():
        return False
    return not any(kind.startswith(_PCI_CLASSES) for kind in _contents("sys/bus/pci/devices/*/class"))


def has_broken_p2p() -> bool:
    """Several RTX 40 cards under a driver before 550.40.07, which claims peer-to-peer copies that do not work."""
    driver = re.search(r" (\d+)\.(\d+)(?:\.(\d+))? ", "".join(_contents("proc/driver/nvidia/version")))
    if not driver or tuple(int(part or 0) for part in driver.groups()) >= (550, 40, 7):
        return False
    gpus = _contents("proc/driver/nvidia/gpus/*/information")
    return len(gpus) > 1 and any("RTX 40" in gpu for gpu in gpus)


def _contents(pattern: str) -> list[str]:
    texts = []
    for path in glob.glob(os.path.join(ROOT, pattern)):
        with contextlib.suppress(OSError), open(path, errors="replace") as file:
            texts.append(file.read())
    return texts


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cores() -> int:
    """Physical cores, but no more than this process may run on."""
    import psutil

    return min(psutil.cpu_count(logical=False) or 1, usable_cpus())
