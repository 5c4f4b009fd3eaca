"""Files for use after training: single objects, and weights in the layout that Transformers loads."""

import filecmp
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from rankcall.train.availability import require
from rankcall.train.checkpoint import atomic, tensors
from rankcall.train.checkpoint.contents import Saved
from rankcall.train.errors import CheckpointError, warn
from rankcall.train.settings.options import PathLike
from rankcall.train.state import PartialState

_UNITS = {"": 1, "B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
_UNITS |= {"KIB": 2**10, "MIB": 2**20, "GIB": 2**30, "TIB": 2**40}
# In an index's metadata and in a lone safetensors file's header. A later export removes only files that carry it.
_MARK = {"written_by": "rankcall.save_model"}


def is_writer(each_node: bool) -> bool:
    state = PartialState()
    return state.is_local_main_process if each_node else state.is_main_process


@contextmanager
def _replacing(destination: Path) -> Iterator[Path]:
    """A scratch folder whose files replace those of `destination` once all are written. An index goes last."""
    with tempfile.TemporaryDirectory(prefix=".rankcall-", dir=destination) as scratch:
        yield Path(scratch)
        written = sorted(Path(scratch).iterdir(), key=lambda path: path.suffix == ".json")
        for path in written:
            atomic.flush(path)
        for path in written:
            atomic.replace(path, destination / path.name)


def save(obj: Any, f: Any, save_on_each_node: bool = False, safe_serialization: bool = False) -> None:
    """`torch.save` on rank 0 only, or once on each node. A failed save leaves the old file as it was."""
    if not is_writer(save_on_each_node):
        return
    if not isinstance(f, (str, os.PathLike)) or (os.path.exists(f) and not os.path.isfile(f)):
        tensors.write_file(obj, f, safe_serialization)  # An open file or a device.
        return
    write_whole(obj, Path(f).resolve(), safe_serialization)


def write_whole(obj: Any, path: Path, safe: bool = False) -> None:
    """The file appears, or changes, only once it is complete."""
    with _replacing(path.parent) as scratch:
        tensors.write_file(obj, scratch / path.name, safe)


def _bytes_of(size: int | str) -> int:
    match = re.fullmatch(r"([\d.]+)\s*([A-Z]*)", str(size).strip().upper())
    if match is None or match[2] not in _UNITS:
        raise ValueError(f"max_shard_size is {size!r}. Give a number of bytes, or a size such as '5GB'.")
    return int(float(match[1]) * _UNITS[match[2]])


def _split(weights: Mapping[str, Any], limit: int) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = [{}]
    filled = 0
    for name, value in weights.items():
        size = getattr(value, "nbytes", 0)
        if parts[-1] and filled + size > limit:
            parts.append({})
            filled = 0
        parts[-1][name] = value
        filled += size
    return parts


def write_model(weights: Mapping[str, Any], directory: PathLike, max_shard_size: int | str, safe: bool) -> None:
    """`model.safetensors` or, above the size, numbered parts and an index."""
    if empty := next((name for name, value in weights.items() if getattr(value, "is_meta", False)), None):
        raise RuntimeError(f"The model cannot be saved: {empty} is on the meta device. Load its weights first.")
    destination = Path(directory).expanduser()
    destination.mkdir(parents=True, exist_ok=True)
    stem, suffix = ("model", ".safetensors") if safe else ("pytorch_model", ".bin")
    parts = _split(tensors.for_safetensors(weights) if safe else weights, _bytes_of(max_shard_size))
    names = [f"{stem}-{number:05}-of-{len(parts):05}{suffix}" for number in range(1, len(parts) + 1)]
    whole, index = stem + suffix, f"{stem}{suffix}.index.json"
    files = dict(zip(names if len(parts) > 1 else [whole], parts, strict=True))
    manifest = atomic.previous_manifest(destination)
    in_checkpoint = whole in manifest.get("files", ()) and whole not in manifest.get("moved", ())
    earlier = _earlier_export(destination, whole, index) - ({whole} if in_checkpoint else set())
    with _replacing(destination) as scratch:
        for name, part in files.items():
            tensors.write_file(part, scratch / name, safe, {} if in_checkpoint else _MARK)
        if len(parts) > 1:
            total = sum(getattr(value, "nbytes", 0) for part in parts for value in part.values())
            places = {key: name for name, part in files.items() for key in part}
            listing = {"metadata": {"total_size": total, **_MARK}, "weight_map": places}
            (scratch / index).write_text(json.dumps(listing, indent=2))
        elif in_checkpoint and _differ(destination / whole, scratch / whole):
            atomic.keep_aside(destination, whole)
        current = {path.name for path in scratch.iterdir()}
    for name in earlier - current:
        (destination / name).unlink(missing_ok=True)
    if whole not in current and (destination / whole).exists():
        warn(
            f"{destination} already holds a {whole}, which save_model leaves alone. `from_pretrained` will load that "
            "file and not the new parts. If it holds other weights, save the model to a folder of its own."
        )


def _differ(old: Path, new: Path) -> bool:
    return old.is_file() and not filecmp.cmp(old, new, shallow=False)


def _earlier_export(folder: Path, whole: str, index: str) -> set[str]:
    """The files in this format that `write_model` wrote into the folder before."""
    ours: set[str] = set()
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):  # No index, or another program's.
        listing = json.loads((folder / index).read_bytes())
        if _MARK.items() <= listing["metadata"].items():
            ours = {index, *listing["weight_map"].values()} & set(os.listdir(folder))
    if whole.endswith(".safetensors"):
        safetensors = require("safetensors", "Saving weights")
        with suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(folder / whole, "pt") as file:
            if _MARK.items() <= (file.metadata() or {}).items():
                ours.add(whole)
    return ours


def merge_fsdp_weights(
    checkpoint_dir: PathLike,
    output_path: PathLike,
    safe_serialization: bool = True,
    remove_checkpoint_dir: bool = False,
) -> None:
    """Write the weights of an FSDP or ZeRO checkpoint as one file. It needs no GPU and no process group."""
    source, destination = Path(checkpoint_dir).expanduser(), Path(output_path).expanduser()
    if remove_checkpoint_dir and destination.resolve().is_relative_to(source.resolve()):
        raise ValueError(f"remove_checkpoint_dir would remove the merged weights too. Write them outside {source}.")
    state = PartialState()
    if state.is_main_process:
        atomic.finish_publishing(source)
        write_model(_read_merged(Saved(source)), destination, 2**62, safe_serialization)
        if remove_checkpoint_dir:
            shutil.rmtree(source)
    state.wait_for_everyone()


def _read_merged(saved: Saved) -> Mapping[str, torch.Tensor]:
    from rankcall.train.checkpoint import shards

    if saved.has("pytorch_model"):
        if any(path.stat().st_size == 0 for path in saved.file("pytorch_model").glob("*optim_states.pt")):
            raise CheckpointError(
                f"{saved.path} holds only one node's ZeRO partitions. Copy the other nodes' over the empty files in "
                f"pytorch_model/, and remove {atomic.MANIFEST}."
            )
        merger = require("deepspeed.utils.zero_to_fp32", "Merging a ZeRO checkpoint")
        return dict(merger.get_fp32_state_dict_from_zero_checkpoint(str(saved.path), saved.file("pytorch_model").name))
    if saved.has("pytorch_model_fsdp_0"):
        weights = shards.read_weights(saved.file("pytorch_model_fsdp_0"), {})
    else:
        weights = shards.read_weights(saved.path, {}) if saved.has(".metadata") else {}
    weights = weights or tensors.read_whole_weights(saved, 0) or {}
    if not weights:
        raise CheckpointError(f"{saved.path} holds no weights. Name the folder that was given to save_state.")
    return weights
