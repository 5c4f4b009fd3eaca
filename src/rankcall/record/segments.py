"""A log of lines that never outgrows a limit: numbered gzip files, of which the first and the latest are kept."""

import os
import zlib
from collections.abc import Iterator
from io import BufferedWriter
from pathlib import Path

MAX_BYTES = 4_500_000  # Of all segments together.
SEGMENT_BYTES = 400_000
_GZIP = 31  # zlib's `wbits` for the gzip format, which `zcat` reads.
_PATTERN = "[0-9]*.jsonl.gz"


class SegmentWriter:
    """Its methods raise OSError where the folder cannot be written."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sizes: dict[int, int] = {}  # By segment number, the oldest first.
        self._number = 0
        self._file: BufferedWriter | None = None
        self._compressor = zlib.compressobj(wbits=_GZIP)

    @property
    def is_full(self) -> bool:
        return self._sizes.get(self._number, 0) >= SEGMENT_BYTES

    def start_segment(self) -> None:
        self.close()
        self._number += 1
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._file = open(_path(self._folder, self._number), "wb", opener=_private)  # noqa: SIM115
        self._sizes[self._number], self._compressor = 0, zlib.compressobj(wbits=_GZIP)

    def write(self, lines: bytes) -> None:
        """Once it returns, the lines can be read even if this process is killed."""
        self._append(self._compressor.compress(lines) + self._compressor.flush(zlib.Z_SYNC_FLUSH))

    def close(self) -> None:
        if self._file:
            with self._file:
                self._append(self._compressor.flush())
            self._file = None

    def _append(self, data: bytes) -> None:
        assert self._file
        self._sizes[self._number] += len(data)
        while sum(self._sizes.values()) > MAX_BYTES and len(self._sizes) > 2:
            second = list(self._sizes)[1]
            del self._sizes[second]
            _path(self._folder, second).unlink(missing_ok=True)
        self._file.write(data)
        self._file.flush()


def read(folder: Path) -> Iterator[tuple[int, list[bytes]]]:
    """Each segment's number and its whole lines. Raises OSError or zlib.error."""
    for path in sorted(folder.glob(_PATTERN)):
        yield int(path.name.partition(".")[0]), _lines(path)


def extend(folder: Path, lines: bytes) -> None:
    """Adds to the log of a writer that was killed. Does nothing where there is no log."""
    if last := max(folder.glob(_PATTERN), default=None):
        compressor, draft = zlib.compressobj(wbits=_GZIP), folder / "draft"
        with open(draft, "wb", opener=_private) as file:
            file.write(compressor.compress(b"\n".join([*_lines(last), lines])) + compressor.flush())
        draft.replace(last)


def _lines(path: Path) -> list[bytes]:
    """Unlike the gzip module, zlib gives all that there is of a file whose end is missing."""
    return zlib.decompressobj(_GZIP).decompress(path.read_bytes()).split(b"\n")[:-1]


def _path(folder: Path, number: int) -> Path:
    return folder / f"{number:08}.jsonl.gz"


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
