"""Writes settings as a config file that Accelerate reads too."""

import json
import os
import shutil
from collections.abc import Mapping

import yaml

from rankcall.config.errors import invalid
from rankcall.config.settings import Given
from rankcall.config.sources.accelerate_file import SECTIONS


def config_document(given: Given, distributed_type: str, ranks: int) -> dict[str, object]:
    """Only keys that Accelerate knows, since it refuses a file with any other."""
    document = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": distributed_type,
        "use_cpu": distributed_type == "MULTI_CPU" or (distributed_type == "NO" and bool(given["cpu"])),
        "num_processes": ranks,
        "num_machines": given["nodes"],
        "machine_rank": given["node_rank"],
        "main_process_ip": given["main_address"],
        "main_process_port": given["main_port"],
        "gpu_ids": given["gpu_ids"],
        "mixed_precision": given["mixed_precision"],
        "debug": given["debug"],
        # These have no effect here, but an update must not lose them.
        "same_network": given["same_network"],
        "rdzv_backend": given["rdzv_backend_in_file"],
        "enable_cpu_affinity": given["cpu_affinity_in_file"],
    }
    for name, (_, table) in SECTIONS.items():
        section = {flag.name: found.value for flag in table if (found := given.find(flag.key))}
        if distributed_type == "DEEPSPEED" and name == "deepspeed_config" and given["nodes"] > 1:
            # Without it Accelerate calls pdsh, even where there is no hostfile.
            section.setdefault("deepspeed_multinode_launcher", "pdsh" if given["hostfile"] else "standard")
        document[name] = section or None
    return {key: value for key, value in document.items() if value is not None}


def write_config(path: str, document: Mapping[str, object]) -> str | None:
    """Returns where the file that was there has been kept, if one was."""
    text = json.dumps(document, indent=2) + "\n"
    if not path.endswith(".json"):
        text = yaml.safe_dump(json.loads(text), sort_keys=False)
    path = os.path.realpath(path)
    kept = f"{path}.bak" if os.path.isfile(path) else None
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if kept:
            shutil.copyfile(path, kept)
        with open(path, "w", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise invalid(f"{path} cannot be written: {error.strerror}", "Choose another with --config_file.") from None
    return kept
