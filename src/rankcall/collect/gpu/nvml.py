"""Prints what NVML knows, as the JSON of a `GpuFacts`. `query.py` runs this file as a program."""

import json
from collections.abc import Callable
from typing import Any

import pynvml  # type: ignore[import-untyped]

MODES = {pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS: "exclusive", pynvml.NVML_COMPUTEMODE_PROHIBITED: "prohibited"}


def _bus_id(handle: object) -> str:
    pci = pynvml.nvmlDeviceGetPciInfo(handle)
    return f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"


def _is_mps_server(pid: int) -> bool:
    try:
        return bool(pynvml.nvmlSystemGetProcessName(pid).endswith("nvidia-cuda-mps-server"))
    except pynvml.NVMLError:
        return False


def _pids(handle: object) -> list[int]:
    return [process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)]


# Any of these may be "not supported": on consumer cards, under MIG, in WSL.
DETAILS: dict[str, Callable[[Any], object]] = {
    "name": pynvml.nvmlDeviceGetName,
    "bus_id": _bus_id,
    "memory": lambda handle: pynvml.nvmlDeviceGetMemoryInfo(handle).total,
    "used": lambda handle: pynvml.nvmlDeviceGetMemoryInfo(handle).used,
    "mode": lambda handle: MODES.get(pynvml.nvmlDeviceGetComputeMode(handle), "default"),
    "mig": lambda handle: pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE,
    "processes": lambda handle: [pid for pid in _pids(handle) if not _is_mps_server(pid)],
    "mps": lambda handle: any(map(_is_mps_server, _pids(handle))),
}


def _device(index: int) -> dict[str, object]:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        device = {"index": index, "uuid": pynvml.nvmlDeviceGetUUID(handle)}
    except pynvml.NVMLError as error:
        return {"index": index, "uuid": "", "fault": str(error)}
    for name, read in DETAILS.items():
        try:
            device[name] = read(handle)
        except pynvml.NVMLError:
            continue
    return device


def _facts() -> dict[str, object] | None:
    try:
        pynvml.nvmlInit()
        return {
            "present": [_device(index) for index in range(pynvml.nvmlDeviceGetCount())],
            "driver": pynvml.nvmlSystemGetDriverVersion(),
            "cuda": pynvml.nvmlSystemGetCudaDriverVersion(),
        }
    except pynvml.NVMLError as error:
        absent = error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        return None if absent else {"trouble": f"NVML says: {error}"}


if __name__ == "__main__":
    print(json.dumps(_facts()))
