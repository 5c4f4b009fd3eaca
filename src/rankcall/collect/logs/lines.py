"""Gives back the lines that were printed, from what terminals, progress bars and pastes made of them."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from rankcall.collect.logs.prefixes import MESSAGE_START

LONGEST = 8000  # Characters of a line that are read. Of a longer one, the start and the end are kept.
WRAP_WIDTHS = range(40, 321)

# Escape sequences, also as `less`, syslog and web pages spell them, byte-order marks, and the holes that NFS leaves.
_NOISE = re.compile(
    r"(?:\x1b|\^\[|#033|\\x1b|\\u001b|[␛\ufffd])\[[\d;?]{0,30}[A-Za-z]|\x1b\][^\x07\x1b\n]{0,300}(?:\x07|\x1b\\)"
    r"|[\ufeff\x00\u200b]+"
)
_TYPOGRAPHY = str.maketrans({"\xa0": " ", "“": '"', "”": '"', "‘": "'", "’": "'"})  # noqa: RUF001
# A progress bar ends without a newline, so the next writer's line is glued to it. So are lines of racing ranks.
_GLUED = re.compile(r"(?<=[^\s:])(?=\[rank\d{1,6}\]:|Traceback \(most recent)|(?<=[s/it]\])(?=\[[IWE]|[IWE]\d{4} )")
_LEADING = re.compile(r"(?: {0,5}\d{1,6}: |\[pod/\S{1,510}\] |[a-z\d][\w.-]{0,252}: )")
_FRESH = re.compile(
    rf"{MESSAGE_START}|$|\s\s|\t| {{0,5}}\d{{1,6}}:(?: |$)|[a-z\d][\w.-]*\d: |\[pod/|\[[a-z_]+\d+\]:|srun: |slurmstepd"
    r"|(?:[a-z_]+\.)*[A-Z]\w*(?:Error|Exception): |torch\.[\w.]+: |==> |[-=*]{20}|\{'\w+': |terminate called|> "
)


def printed_lines(text: str, first: int, *, unwrap: bool) -> Iterator[tuple[int, str]]:
    """Each line with its number in the file, where `text` begins at line `first`."""
    lines = _NOISE.sub("", text).replace("\r\n", "\n").split("\n")
    if not text.isascii():
        lines = [line if line.isascii() else line.translate(_TYPOGRAPHY) for line in lines]
    if not lines[-1]:
        lines.pop()
    for offset, line in _unwrapped(lines) if unwrap else enumerate(lines):
        if "\r" in line or ("]" in line[12:] or "Traceback" in line[1:]) and _GLUED.search(line):
            yield from ((first + offset, part) for part in _parts(line))
        else:
            yield first + offset, _bounded(line)


def _bounded(line: str) -> str:
    return (line if len(line) <= LONGEST else f"{line[: LONGEST // 2]} {line[-LONGEST // 2 :]}").rstrip()


def _parts(line: str) -> Iterator[str]:
    """The pieces of a redrawn or glued line. A label in front of the line belongs to them all."""
    label = found[0] if (found := _LEADING.match(line)) and (found[0][-3].isdigit() or found[0][0] == "[") else ""
    for drawing in line[len(label) :].split("\r"):
        yield from (_bounded(label + part) for part in _GLUED.split(drawing) if part.strip())


def _unwrapped(lines: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Joins lines that a terminal broke at its width, or a mail program between words."""
    width = max(map(len, lines), default=0)
    if width not in WRAP_WIDTHS:
        yield from enumerate(lines)
        return
    broken = [_broken(line, following, width) for line, following in pairwise(lines)]
    lengths = [len(line) for line, is_broken in zip(lines, broken, strict=False) if is_broken]
    at_width = sum(length >= width - 1 for length in lengths) >= 0.8 * len(lengths)
    if len(lengths) < (1 if width % 10 == 0 else 2):
        yield from enumerate(lines)
        return
    start, pieces = 0, []
    for offset, (line, is_broken) in enumerate(zip(lines, [*broken, False], strict=True)):
        pieces.append(line)
        if is_broken and (not at_width or len(line) >= width - 1):
            pieces.append(_seam(line, lines[offset + 1], width, at_width))
        else:
            yield start, "".join(pieces)
            start, pieces = offset + 1, []


def _broken(line: str, following: str, width: int) -> bool:
    """Whether the next line's first word would not have fitted on this one, and begins no message."""
    if len(line) + 1 + len(following.partition(" ")[0]) < width or not line.strip():
        return False
    return not _FRESH.match(following) or (len(line) == width and following[:1] == " " and " File " not in following)


def _seam(line: str, following: str, width: int, at_width: bool) -> str:
    """What stood at the break: nothing inside a word, else a space that was trimmed."""
    if line.endswith(" ") or following.startswith(" "):
        return ""
    if at_width:
        return " " * (width - len(line))
    too_long = len(line) == width and len(line.rpartition(" ")[2] + following.partition(" ")[0]) > width
    return "" if too_long or re.search(r"[a-z]-$", line) else " "
