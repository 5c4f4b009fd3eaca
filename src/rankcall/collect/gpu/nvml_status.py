"""For each line on its standard input, prints every GPU's status as the JSON of a list of `GpuReading`.

`status.py` runs this file as a program for as long as a job runs.
"""

import json
import sys
from collections.abc import Callable
from typing import Any

import pynvml  # type: ignore[import-untyped]

# NVML's bits for why the clocks are held down. The others, such as "idle", are no trouble.
THROTTLES = {0x04: "power cap", 0x08: "hardware slowdown", 0x60: "temperature", 0x80: "power brake"}


def _nvlinks_down(handle: object) -> list[int]:
    down = []
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        try:
            if pynvml.nvmlDeviceGetNvLinkState(handle, link) == pynvml.NVML_FEATURE_DISABLED:
                down.append(link)
        except pynvml.NVMLError:  # It has no more links.
            break
    return down


def _bus_id(handle: object) -> dict[str, object]:
    pci = pynvml.nvmlDeviceGetPciInfo(handle)
    return {"bus_id": f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"}


def _memory(handle: object) -> dict[str, object]:
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    return {"memory_used": memory.used, "memory_total": memory.total}


def _throttled(handle: object) -> dict[str, object]:
    bits = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle)
    return {"throttled": [reason for mask, reason in THROTTLES.items() if bits & mask]}


def _ecc_errors(handle: object) -> dict[str, object]:
    kind, since_reset = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
    return {"ecc_errors": pynvml.nvmlDeviceGetTotalEccErrors(handle, kind, since_reset)}


def _remapped_rows(handle: object) -> dict[str, object]:
    *_, pending, failed = pynvml.nvmlDeviceGetRemappedRows(handle)
    return {"remap_pending": bool(pending), "remap_failed": bool(failed)}


# Any of these may be "not supported": on consumer cards, under MIG, in WSL.
READS: list[Callable[[Any], dict[str, object]]] = [
    lambda handle: {"name": pynvml.nvmlDeviceGetName(handle)},
    lambda handle: {"pids": [process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)]},
    lambda handle: {"utilization": pynvml.nvmlDeviceGetUtilizationRates(handle).gpu},
    lambda handle: {"temperature": pynvml.nvmlDeviceGetTemperature(handle, pynvml.NVML_TEMPERATURE_GPU)},
    lambda handle: {"nvlinks_down": _nvlinks_down(handle)},
    _bus_id,
    _memory,
    _throttled,
    _ecc_errors,
    _remapped_rows,
]


def _reading(index: int) -> dict[str, object]:
    reading: dict[str, object] = {"index": index}
    for read in READS:
        try:
            reading |= read(pynvml.nvmlDeviceGetHandleByIndex(index))
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
                return {"index": index, "lost": True}
    return reading


if __name__ == "__main__":
    pynvml.nvmlInit()
    count = pynvml.nvmlDeviceGetCount()
    for _ in sys.stdin:
        print(json.dumps([_reading(index) for index in range(count)]), flush=True)
