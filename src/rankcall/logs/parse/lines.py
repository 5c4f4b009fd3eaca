"""Gives back the lines that were printed, from what terminals, progress bars and pastes made of them."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise

from rankcall.logs.parse.prefixes import MESSAGE_START

LONGEST = 8000  # Characters of a line that are read. Of a longer one, the start and the end are kept.
WRAP_WIDTHS = range(40, 321)
_SAME_START = 30  # Characters. Lines that begin alike for so long are repeats of a message, and not parts of one.

# Escape sequences, also as `less`, syslog and web pages spell them, byte-order marks, and the holes that NFS leaves.
_NOISE = re.compile(
    r"(?:\x1b|\^\[|#033|\\x1b|\\u001b|[␛\ufffd])\[[\d;?]{0,30}[A-Za-z]|\x1b\][^\x07\x1b\n]{0,300}(?:\x07|\x1b\\)"
    r"|[\ufeff\x00\u200b]+"
)
_TYPOGRAPHY = str.maketrans({"\xa0": " ", "“": '"', "”": '"', "‘": "'", "’": "'"})  # noqa: RUF001
# A progress bar ends without a newline, so the next writer's line is glued to it. So are lines of racing ranks.
_GLUED = re.compile(
    r"(?<=[^\s:])(?=\[rank\d{1,6}\]:)|(?<=[st]\])(?=\[[IWE]|[IWE]\d{4} |Traceback )|(?<=last\):)(?=Traceback |  File )"
)
# A web form puts spaces in place of a pasted traceback's line breaks.
_FRAME = re.compile(r' File "[^"]{1,1000}", line \d')
_RUN_TOGETHER = re.compile(
    r'(?<!\]:) (?=File "|Traceback \(most|\[rank\d|[\w.]{1,120}(?:Error|Exception): '
    r"|[IWE]\d{4} |(?:WARNING|ERROR):torch)"
)
_BROKEN_WATCHDOG = re.compile(r"(operation timeout:) ?\n {0,8}(WorkNCCL\(.*)")  # People break that long line there.
_LEADING = re.compile(r"(?: {0,5}\d{1,6}: |\[pod/\S{1,510}\] |[a-z\d][\w.-]{0,252}: )")
_PADDED = re.compile(r" *: ")  # The rest of a `name      : value` row.
_FRESH = re.compile(
    rf"{MESSAGE_START}|$|\s\s|\t| {{0,5}}\d{{1,6}}:(?: |$)|\[pod/|\[[a-z_]+\d+\]:|srun: |slurmstepd"
    r"|(?:[a-z_]+\.)*[A-Z]\w*(?:Error|Exception): |torch\.[\w.]+: |==> |[-=*]{20}|\{'\w+': |terminate called|> "
    r"|(?:error|warning)\[|.{0,60}\d%\||Killed$|Segmentation fault|Fatal Python|pdsh@|Using /|\S{1,40} \[rank\d"
)


def printed_lines(text: str, first: int, *, unwrap: bool) -> Iterator[tuple[int, str]]:
    """Each line with its number in the file, where `text` begins at line `first`."""
    text = _BROKEN_WATCHDOG.sub(r"\1 \2\n", _NOISE.sub("", text).replace("\r\n", "\n"))
    lines = text.split("\n" if "\n" in text else "\r")
    if not text.isascii():
        lines = [line if line.isascii() else line.translate(_TYPOGRAPHY) for line in lines]
    if not lines[-1]:
        lines.pop()
    for offset, line in _unwrapped(lines) if unwrap else enumerate(lines):
        if 'File "' in line[40:] and len(_FRAME.findall(line, 0, LONGEST)) > 2 and "\\n" not in line:
            yield from ((first + offset, part) for part in _RUN_TOGETHER.split(_bounded(line)))
        elif "\r" in line or (("]" in line[12:] or "last):" in line) and _GLUED.search(line)):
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
    width = max((len(line) for line in lines if " " in line.strip()), default=0)  # A long word may be left whole.
    broken = _breaks(lines, width) if width in WRAP_WIDTHS else set()
    if not broken:
        yield from enumerate(lines)
        return
    # A terminal fills each line, but for spaces that the paste trimmed.
    at_width = sum(len(lines[index]) == width for index in broken) >= 0.6 * len(broken)
    start, pieces = 0, []
    for index, line in enumerate(lines):
        pieces.append(line)
        if index in broken and (not at_width or len(line) >= width - 1 or _PADDED.match(lines[index + 1])):
            pieces.append(" " * (width - len(line)) if at_width else _seam(line, lines[index + 1], width))
        else:
            yield start, "".join(pieces)
            start, pieces = index + 1, []


def _breaks(lines: Sequence[str], width: int) -> set[int]:
    """The lines that seem to go on in the next: its first word would not have fitted, and begins no message."""
    labels = Counter(found[0] for line in lines if (found := _LEADING.match(line)))
    broken = set()
    for index, (line, following) in enumerate(pairwise(lines)):
        label = _LEADING.match(following)
        repeated = line[:_SAME_START] == following[:_SAME_START] and len(line[:_SAME_START].split()) > 2
        if not line.strip() or repeated or (label and labels[label[0]] > 2):
            continue
        full = len(line) + 1 + len(following.partition(" ")[0]) >= width
        indented = len(line) == width and following[:1] == " " and not following.startswith(("  File", "    "))
        if (full and not _FRESH.match(following)) or indented or (len(line) > width - 24 and _PADDED.match(following)):
            broken.add(index)
    # The longest line of any log is full. Alone it counts only if the next lacks the label that it has.
    alone = len(broken) == 1 and not re.match(r"\d+: |\[pod/", lines[min(broken)])
    return set() if alone else broken


def _seam(line: str, following: str, width: int) -> str:
    """What stood at a mail program's break: nothing inside a word, else a space."""
    too_long = len(line) == width and len(line.rpartition(" ")[2] + following.partition(" ")[0]) > width
    return "" if too_long or line.endswith(" ") or re.search(r"[a-z]-$", line) else " "
