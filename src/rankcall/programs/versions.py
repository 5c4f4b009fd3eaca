"""Prints, as one line of JSON, what a bug report needs to know of this interpreter and its torch."""

import json
import platform
from importlib import metadata
from typing import Dict

PACKAGES = ("torch", "accelerate", "transformers", "deepspeed", "peft", "trl", "numpy")


def versions() -> Dict[str, str]:
    found = {"version": platform.python_version()}
    for name in PACKAGES:
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = "not installed"
    try:
        found.update(_torch_build())
    except Exception as error:  # A torch that does not load is just what a bug report should show.
        found["import torch"] = f"{type(error).__name__}: {error}"
    return found


def _torch_build() -> Dict[str, str]:
    import torch
    import torch.distributed as dist

    backends = [name for name in ("nccl", "gloo", "mpi", "xccl") if getattr(dist, f"is_{name}_available", bool)()]
    build = {"backends": ", ".join(backends), "CUDA": torch.version.cuda, "ROCm": torch.version.hip}
    if "nccl" in backends:
        build["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))  # type: ignore[no-untyped-call]
    return {name: value for name, value in build.items() if value}


if __name__ == "__main__":
    print("\n" + json.dumps(versions()))
