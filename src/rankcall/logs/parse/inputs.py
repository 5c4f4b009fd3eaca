"""Opens what the user named: files, folders, gzip and standard input, each a log or a recorder dump."""

import gzip
import io
import os
import re
import sys
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import cast

import webencodings  # type: ignore[import-untyped]
from msgspec import structs

from rankcall.logs.model import ParsedLog
from rankcall.logs.parse import recorder_dumps
from rankcall.logs.parse.reader import BLOCK, Reader
from rankcall.model import words
from rankcall.model.calls import GroupView
from rankcall.model.codes import Code
from rankcall.model.finding import Finding, Refusal

MAX_FILES = 50_000

# In a folder, source code and configs would show messages that nothing printed. Dumps end in their rank.
_WORTH_READING = re.compile(
    r"(?:\.(?:log|out|err|txt|stdout|stderr|[oe]?\d+)|^[^.]+|\d\.(?:json|pkl|pickle))(?:\.gz)?$"
)
_CONTROL_BYTES = re.compile(rb"[\x01-\x06\x0e-\x1a\x1c-\x1f]")  # A tenth of a checkpoint's bytes, and none of a log's.
_SKIPPED_FOLDERS = re.compile(r"\..|__pycache__$|site-packages$|node_modules$")


class NotALog(Exception):
    pass


@dataclass
class Material:
    """What was read."""

    parsed: ParsedLog = field(default_factory=lambda: ParsedLog({}))
    recorded: dict[int, list[GroupView]] = field(default_factory=dict)  # From dumps, by rank.


def read(names: Sequence[str]) -> Material:
    """`-` is standard input. A file that was named must be readable; in a folder, other files are passed over."""
    material, reader, cuts = Material(), Reader(), list[str]()
    # A file that is read twice would look like two nodes with the same ranks.
    files = {os.path.realpath(name): (name, named) for name, named in _files(names, cuts)}
    for name, named in files.values():
        try:
            with sys.stdin.buffer if name == "-" else open(name, "rb") as file:
                _read_one("stdin" if name == "-" else name, cast(io.BufferedReader, file), reader, material)
        except (EOFError, zlib.error, gzip.BadGzipFile):
            cuts.append(f"{name} is a damaged or unfinished gzip file: only its start was read.")
        except (OSError, NotALog, recorder_dumps.BadDump) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            if named:
                raise _refusal(f"{name} cannot be read: {reason}") from None
            if not isinstance(error, NotALog):
                cuts.append(f"{name} was not read: {reason}.")
    parsed = reader.parsed()
    if not parsed.speakers and not material.recorded:
        raise _refusal(f"there is no log text and no recorder dump in {', '.join(names)}", *cuts)
    material.parsed = structs.replace(parsed, cuts=[*cuts, *parsed.cuts])
    return material


def _refusal(summary: str, *evidence: str) -> Refusal:
    fix = "Name a run folder, text logs or a folder of them, or Flight Recorder dumps. Each may be gzipped."
    return Refusal(Finding(code=Code.CONFIG_INVALID, summary=summary, evidence=evidence, fix=fix))


def _files(names: Sequence[str], cuts: list[str]) -> Iterator[tuple[str, bool]]:
    """Each file, and whether the user named it. What is left out on purpose is added to `cuts`."""
    for name in names:
        if name == "-" or not os.path.isdir(name):
            yield name, True
            continue
        count = 0
        for folder, subfolders, files in os.walk(name):
            if earlier := _earlier_attempts(subfolders):
                cuts.append(f"Only the last attempt in {folder} was read, and not {words.listing(earlier)}.")
            subfolders[:] = sorted(sub for sub in subfolders if not _SKIPPED_FOLDERS.match(sub) and sub not in earlier)
            paths = [Path(folder, file) for file in sorted(files) if _WORTH_READING.search(file)]
            if (count := count + len(paths)) > MAX_FILES:
                raise _refusal(f"{name} holds more than {MAX_FILES:,} files")
            yield from ((str(path), False) for path in paths if path.is_file())


def _earlier_attempts(folders: Sequence[str]) -> list[str]:
    """torchrun's --log_dir has a folder for each restart."""
    attempts = [folder for folder in folders if re.fullmatch(r"attempt_\d+", folder)]
    return sorted(attempts, key=lambda folder: int(folder.removeprefix("attempt_")))[:-1]


def _read_one(name: str, file: io.BufferedReader, reader: Reader, material: Material) -> None:
    unpacked = _Unpacked(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else None
    stream = unpacked or file
    start = stream.read(BLOCK)
    if recorder_dumps.is_pickle(start) or recorder_dumps.is_json_dump(start):
        if (rank := recorder_dumps.rank_in_name(name)) is None:
            raise recorder_dumps.BadDump("a recorder dump's name must end in its rank, as in nccl_trace_rank_3")
        material.recorded.setdefault(rank, []).extend(
            recorder_dumps.groups(start + stream.read(recorder_dumps.LARGEST))
        )
    elif len(_CONTROL_BYTES.findall(start)) > len(start) / 20:
        raise NotALog("it is not text")
    else:
        text, _ = webencodings.iter_decode(chain([start], iter(lambda: stream.read(BLOCK), b"")), "utf-8")
        reader.read(os.fsencode(name).decode(errors="replace"), text)
    if unpacked and unpacked.damage:
        raise unpacked.damage


class _Unpacked(gzip.GzipFile):
    """Ends quietly where the file is damaged: a job that was killed leaves its gzip file unfinished."""

    damage: Exception | None = None

    def read(self, size: int | None = -1) -> bytes:
        data = b""
        try:
            while size and len(data) < size and not self.damage and (more := self.read1(size - len(data))):
                data += more
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            self.damage = error
        return data
