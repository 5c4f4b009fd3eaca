"""`rankcall env`: a summary of this host for a bug report, without secrets."""

import json
import os
import platform
import shutil
import socket
import sys
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

import psutil

import rankcall
from rankcall.collect.gpu.count import ask_python
from rankcall.collect.gpu.query import query_gpus
from rankcall.config.errors import invalid, quoted
from rankcall.config.flags import dialects
from rankcall.config.resolve.interpreter import choose_python
from rankcall.config.resolve.ssh_env import NEEDED
from rankcall.config.settings import Given
from rankcall.config.sources.accelerate_file import find_config
from rankcall.config.sources.command_line import read_flags
from rankcall.model.secrets import redact, redact_variable
from rankcall.report.terminal import harmless

_FLAGS = tuple(dialects.by_name(dialects.GROUPS["launch"])[name] for name in ("config_file", "python"))
_VARIABLES = (*NEEDED, "CUDA_*", "*_VISIBLE_DEVICES", "LD_*", "MASTER_*", "PET_*", "SLURM_JOB_N*", "SLURM_STEP_*")
GIB = 2**30


def main(argv: Sequence[str]) -> int:
    given = Given(_FLAGS)
    if rest := read_flags(argv, {"flags": _FLAGS}, given, "rankcall env", abbreviations=False, operands=""):
        raise invalid(f"rankcall env does not take {quoted(rest[0])}", "Name a config with --config_file.")
    given.add_variables("RANKCALL_", _FLAGS[1:], os.environ)
    python, config = choose_python("launch", given, os.environ), find_config(given, os.environ)
    sections = {
        f"rankcall {rankcall.__version__}": _host(),
        f"The ranks' Python: {python}": _python(python.value),
        "NVIDIA GPUs": _gpus(),
        "Network": _interfaces(),
        "Variables": _variables(os.environ),
        f"Config: {config[0]}" if config else "Config": _config(config[1] if config else ""),
    }
    for title, lines in sections.items():
        body = "\n".join(f"  {line}" for line in lines) or "  none"
        print(harmless(redact(f"{title}\n{body}\n", os.environ)))
    return 0


def _host() -> Iterator[str]:
    yield f"platform: {platform.platform()}"
    yield f"runs on: Python {platform.python_version()} ({sys.executable})"
    yield f"CPUs: {os.cpu_count()}; memory: {psutil.virtual_memory().total / GIB:.1f} GiB"
    if os.path.isdir("/dev/shm"):
        yield f"/dev/shm: {shutil.disk_usage('/dev/shm').total / GIB:.2f} GiB"


def _python(python: str) -> list[str]:
    try:
        return [f"{name}: {value}" for name, value in json.loads(ask_python(python, "versions", os.environ)).items()]
    except (OSError, ValueError) as error:
        return [f"it could not be asked: {error}"]


def _gpus() -> Iterator[str]:
    if facts := query_gpus(os.environ):
        yield facts.trouble or f"driver: {facts.driver}"
        for gpu in facts.present:
            hidden = "" if gpu in facts.visible else ", not visible"
            yield f"{gpu.index}: {gpu.fault or gpu.name}, {gpu.memory / GIB:.0f} GiB{hidden}"


def _interfaces() -> Iterator[str]:
    """Without the addresses, which do not belong in a public report."""
    addresses, families = psutil.net_if_addrs(), {socket.AF_INET: "IPv4", socket.AF_INET6: "IPv6"}
    for name, state in sorted(psutil.net_if_stats().items()):
        kinds = sorted({families[found.family] for found in addresses.get(name, ()) if found.family in families})
        if state.isup and kinds:
            yield f"{name}: {' and '.join(kinds)}, MTU {state.mtu}" + (f", {state.speed} Mb/s" if state.speed else "")


def _variables(environ: Mapping[str, str]) -> list[str]:
    names = [name for name in sorted(environ) if any(fnmatchcase(name, pattern) for pattern in _VARIABLES)]
    return [f"{name}={redact_variable(name, environ[name])}" for name in names]


def _config(text: str) -> Iterator[str]:
    for line in text.splitlines():
        key, colon, value = line.partition(":")
        yield key + colon + (" " + redact_variable(key.strip("\"'#- \t"), value.strip()) if value.strip() else "")
