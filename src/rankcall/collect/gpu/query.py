"""A node's NVIDIA GPUs, through NVML in a child process, since a faulty driver can block its caller for ever."""

import functools
import os
import re
import sys
from collections.abc import Mapping, Sequence

import msgspec

from rankcall.model.gpus import Gpu, GpuFacts

TIMEOUT = 15  # Without persistence mode the driver needs a second or so to wake each GPU.
LIBRARY = "libnvidia-ml.so.1"
DRIVER_SIGNS = ("/proc/driver/nvidia", "/dev/nvidiactl", "/dev/dxg")  # The last is WSL's.


def query_gpus(environ: Mapping[str, str]) -> GpuFacts | None:
    """The GPUs that a process with this environment would see, or None where there is no NVIDIA driver.

    The driver is asked once in the life of a process.
    """
    facts = _ask_driver(environ.get("LD_LIBRARY_PATH", ""), TIMEOUT)
    if facts is None:
        return None
    # A device that the cgroup denies, or that has fallen off the bus, is counted by NVML and not by CUDA.
    working = [gpu for gpu in facts.present if not gpu.fault]
    return msgspec.structs.replace(facts, visible=select(working, environ.get("CUDA_VISIBLE_DEVICES")))


def select(gpus: Sequence[Gpu], wanted: str | None) -> list[Gpu]:
    """CUDA's reading of CUDA_VISIBLE_DEVICES: an entry that names nothing ends the list, a repeated one empties it."""
    if wanted is None:
        return list(gpus)
    chosen: list[Gpu] = []
    for entry in wanted.split(","):
        gpu = _named(gpus, entry.strip())
        if gpu is None:
            break
        if gpu in chosen:
            return []
        chosen.append(gpu)
    return chosen


def _named(gpus: Sequence[Gpu], entry: str) -> Gpu | None:
    if entry.startswith("MIG-"):
        return Gpu(index=-1, uuid=entry, mig=True) if any(gpu.mig for gpu in gpus) else None
    if entry.startswith("GPU-"):
        matches = [gpu for gpu in gpus if gpu.uuid.startswith(entry)]
        return matches[0] if len(matches) == 1 else None
    number = re.match(r"\+?[0-9]{1,9}", entry)  # CUDA reads it with strtoul.
    return gpus[int(number[0])] if number and int(number[0]) < len(gpus) else None


@functools.cache
def _ask_driver(library_path: str, timeout: float) -> GpuFacts | None:
    libraries = [os.path.join(folder, LIBRARY) for folder in library_path.split(":") if folder]
    if not any(map(os.path.exists, [*DRIVER_SIGNS, *libraries])):
        return None
    from rankcall.collect.run_child import output_of

    program = [sys.executable, os.path.join(os.path.dirname(__file__), "nvml.py")]
    try:
        answer = output_of(program, {**os.environ, "LD_LIBRARY_PATH": library_path}, timeout)
        facts: GpuFacts | None = msgspec.json.decode(answer, type=GpuFacts | None)
    except (OSError, msgspec.DecodeError) as error:
        return GpuFacts(trouble=f"NVML could not be read: {error}")
    return facts
