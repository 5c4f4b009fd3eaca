"""An environment for each fine-tuning tool, since each pins its own Transformers. It is built once and then reused.

torch is conda-forge's CPU build where micromamba is installed, and otherwise PyPI's build (up to 6 GB).
"""

import fcntl
import shutil
import subprocess
import sys
from typing import NamedTuple

from torch_releases import CACHE, UV, install


class Tool(NamedTuple):
    requirement: str
    torch: dict[str, str]  # The releases of torch and of the packages that are compiled against it.
    libraries: tuple[str, ...] = ()  # Those that the tool leaves open, and whose lines a finding may name.


AXOLOTL = Tool("axolotl==0.19.0", {"torch": "2.13.0"})
LLAMA_FACTORY = Tool(
    "llamafactory==0.9.5",
    {"torch": "2.10.0", "torchvision": "0.25.0", "torchaudio": "2.10.0"},
    ("transformers==5.6.0", "accelerate==1.11.0", "peft==0.18.1", "trl==0.24.0", "datasets==4.0.0"),
)


def environment(tool):
    """Builds the tool's environment unless it is there, and returns its folder."""
    name = tool.requirement.replace("==", "-")
    folder, built = CACHE / name, CACHE / name / "built-from"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists() or built.read_text() != repr(tool):
            shutil.rmtree(folder, ignore_errors=True)
            if not _torch_from_conda_forge(tool, folder):
                subprocess.run([*UV, "venv", "--clear", "--python", sys.executable, folder], check=True)
            install(folder, [tool.requirement, *tool.libraries, *map("==".join, tool.torch.items())])
            built.write_text(repr(tool))
    return folder


def _torch_from_conda_forge(tool, folder):
    if not shutil.which("micromamba"):
        return False
    builds = [f"{name}={release}=cpu*" for name, release in tool.torch.items() if name != "torch"]
    packages = ["python=3.12", f"pytorch={tool.torch['torch']}=cpu_generic*", *builds]
    create = ["micromamba", "create", "--yes", "--quiet", "--no-pyc", "--override-channels", "--channel", "conda-forge"]
    return subprocess.run([*create, "--prefix", folder, *packages]).returncode == 0
