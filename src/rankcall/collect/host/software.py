"""What a node will run: its packages' versions, read without importing them, and digests of its program."""

import hashlib
import json
import os
import re
import sys
from collections.abc import Mapping, Sequence

from rankcall.collect.host.resources import entries, read
from rankcall.collect.run_child import output_of
from rankcall.model.request import Program
from rankcall.model.secrets import redact_arguments

TIMEOUT = 10
MAX_FLAGS = 200

_PACKAGES = {"torch": "torch", "accelerate": "Accelerate", "deepspeed": "DeepSpeed", "transformers": "Transformers"}
_METADATA = re.compile(rf"({'|'.join(_PACKAGES)}|nvidia_nccl_cu\d+)(?:-.*)?\.(?:dist|egg)-info", re.IGNORECASE)
_ASK = "import sys; path = sys.path[1:]; del sys.path[0]; import json; print(json.dumps([sys.version_info[:3], path]))"
# Flags that tell a node which one it is, and so rightly differ.
_PER_NODE = re.compile(r"rank|node|host|addr|(?:^|[-_])(?:ip|gpus?|devices?|nproc)(?:$|[-_])", re.IGNORECASE)


def versions(python: str, environ: Mapping[str, str]) -> dict[str, str]:
    """Of the interpreter `python`, of the packages that it would import, and of the CUDA that its torch is for."""
    if python == sys.executable and environ.get("PYTHONPATH") == os.environ.get("PYTHONPATH"):
        release, path = sys.version_info[:3], sys.path
    else:
        release, path = json.loads(output_of([python, "-c", _ASK], environ, TIMEOUT))
    found = {"Python": ".".join(map(str, release))}
    # importlib.metadata would give the same, and takes longer to import than all of preflight takes to run.
    for folder in path:
        for match in filter(None, map(_METADATA.fullmatch, entries(folder))):
            text = read(f"{folder}/{match[0]}/METADATA") or read(f"{folder}/{match[0]}/PKG-INFO")
            if version := re.search(r"^Version: (\S{1,64})", text, re.MULTILINE):
                found.setdefault(_PACKAGES.get(match[1].lower(), "NCCL"), version[1])
    build = next(filter(None, (read(f"{folder}/torch/version.py") for folder in path)), "")
    if cuda := re.search(r"""^cuda\b.*= ['"]([\d.]+)['"]""", build, re.MULTILINE):
        found["CUDA"] = cuda[1]
    return found


def program_digest(program: Program) -> str:
    """Of the script's text, whatever its line ends. A module outside the working folder counts by its name."""
    stem = program.target.replace(".", "/")
    files = [f"{stem}.py", f"{stem}/__main__.py"] if program.kind == "module" else [program.target]
    for path in filter(os.path.isfile, files):
        with open(path, "rb") as file:
            return hashlib.sha256(file.read(64 << 20).replace(b"\r\n", b"\n")).hexdigest()[:12]
    return "" if program.kind == "script" else digest(os.path.basename(program.target), "")


def flags(arguments: Sequence[str], environ: Mapping[str, str]) -> dict[str, str]:
    """The arguments by flag, without secrets. Words before the first flag go under "the first arguments"."""
    grouped: dict[str, list[str]] = {}
    flag = "the first arguments"
    for word in redact_arguments(arguments, environ):
        if named := re.fullmatch(r"(--?[A-Za-z][\w.-]{0,60})(?:=(.*))?", word, re.DOTALL):
            flag = named[1]
            grouped.setdefault(flag, []).extend([named[2]] if named[2] else [])
        elif not _PER_NODE.search(word.partition("=")[0] if "=" in word else ""):  # Hydra's node_rank=1.
            grouped.setdefault(flag, []).append(word)
    shared = [(flag, "\0".join(values)) for flag, values in grouped.items() if not _PER_NODE.search(flag)]
    return dict(shared[:MAX_FLAGS])


def digest(text: str, salt: str) -> str:
    return hashlib.sha256(f"{salt}\0{text}".encode(errors="surrogateescape")).hexdigest()[:12]
