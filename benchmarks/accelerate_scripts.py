"""Counts the scripts in some checkouts that would run on rankcall with only their imports changed.

    python benchmarks/accelerate_scripts.py ~/diffusers/examples ~/transformers/examples ...

A script is a file that makes an `Accelerator` or calls its `prepare`. It is read, not run. It has a blocker if rankcall
lacks a name that it imports, a member of the Accelerator or its state that it uses, or a keyword that it passes to one
of those, even in a branch that is off by default.
Exits 1 if fewer than 160 in 164 have no blocker.
"""

import argparse
import ast
import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rig import verdict

import rankcall

# What scripts call their objects, and a real one to look members up on.
OBJECTS = {"accelerator": lambda: rankcall.Accelerator(cpu=True), "distributed_state": rankcall.PartialState}
# Members that are None in a plain job, and what they hold in others.
OPTIONAL = {
    "deepspeed_plugin": lambda: rankcall.DeepSpeedPlugin(),
    "fsdp_plugin": lambda: rankcall.FullyShardedDataParallelPlugin(),
    "parallelism_config": lambda: rankcall.ParallelismConfig(),
}
KEYWORDS_THAT_ARE_REFUSED = {"megatron_lm_plugin", "torch_tp_plugin", "sp_size", "param_init_fn"}


def imports(tree: ast.AST) -> Iterator[tuple[str, str, str]]:
    """The module, the name, and what the script calls it."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and re.match(r"accelerate\b", node.module or ""):
            for alias in node.names:
                yield str(node.module).replace("accelerate", "rankcall", 1), alias.name, alias.asname or alias.name


def look_up(path: str, known: dict[str, Any]) -> Any:
    """What a dotted name stands for, or None if that is not rankcall's business. Raises if a member is missing."""
    root, *members = path.removeprefix("self.").split(".")
    value = known.get(root)
    for member in members:
        if not type(value).__module__.startswith("rankcall."):
            return None
        value = getattr(value, member)
        value = OPTIONAL[member]() if value is None and member in OPTIONAL else value
    return value


def blockers(tree: ast.AST, objects: dict[str, Any]) -> set[str]:
    known, found = dict(objects), set()
    for module, name, local in imports(tree):
        try:
            known[local] = getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError):
            found.add(f"{module}.{name}")
    for node in ast.walk(tree):
        named = node.func if isinstance(node, ast.Call) else node
        if not isinstance(named, (ast.Attribute, ast.Name)) or not re.fullmatch(r"[\w.]+", path := ast.unparse(named)):
            continue
        try:
            value = look_up(path, known)
        except AttributeError:
            found.add(path)
            continue
        if isinstance(node, ast.Call) and callable(value) and getattr(value, "__module__", "").startswith("rankcall."):
            keywords = {keyword.arg for keyword in node.keywords if keyword.arg}
            found |= {f"{path}({name}=)" for name in keywords & KEYWORDS_THAT_ARE_REFUSED}
            try:
                inspect.signature(value).bind_partial(**dict.fromkeys(keywords))
            except TypeError as error:
                found.add(f"{path}: {error}")
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkouts", type=Path, nargs="+")
    objects, total, blocked = {name: make() for name, make in OBJECTS.items()}, 0, 0
    for checkout in parser.parse_args().checkouts:
        sources = {path: path.read_text(errors="replace") for path in sorted(checkout.rglob("*.py"))}
        scripts = {
            path: text for path, text in sources.items() if re.search(r"\bAccelerator\(|accelerator\.prepare\(", text)
        }
        found = {path: blockers(ast.parse(text), objects) for path, text in scripts.items()}
        print(f"{checkout}: {sum(not each for each in found.values())} of {len(found)}")
        for path, missing in found.items():
            if missing:
                print(f"  {path.relative_to(checkout)}: {', '.join(sorted(missing))}")
        total, blocked = total + len(found), blocked + sum(map(bool, found.values()))
    summary = f"{total - blocked} of {total} scripts have no blocker (target: 160 in 164)"
    return int(not verdict(summary, total > 0 and (total - blocked) * 164 >= total * 160))


if __name__ == "__main__":
    sys.exit(main())
