"""Reads logs of any size in one pass and in bounded memory.

Every line near a file's start and end is read. In between, where a long job prints little but its loss, a
multi-string search finds the lines that hold an anchor, and only those and the lines after them are read.
"""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from itertools import chain

from ahocorasick_rs import AhoCorasick, BytesAhoCorasick, Implementation

from rankcall.logs.model import Kind, Match, ParsedLog, Place
from rankcall.logs.parse import tracebacks
from rankcall.logs.parse.lines import printed_lines
from rankcall.logs.parse.patterns import HOST, MENTION, PATTERNS, PROGRESS, VARIABLE, WORLD_SIZE, Pattern
from rankcall.logs.parse.prefixes import Prefixes

BLOCK = 256 * 1024  # Bytes. The first block of a file and the last three are read line by line.
AFTER_STACK = 16 * 1024  # Characters read after the start of a stack in the middle of a file.
FLOOD = 4 * 1024 * 1024  # Characters that one anchor may have read in the middles of files.
MAX_OF_A_KIND = 20_000
REPEATS = 4  # Of one message from one rank, the first and the last three are kept.
LAST_OUTPUT = 3  # Lines that are kept of what came before a report of a failure.
LOOKED_BACK = 64  # Lines before that report in which they are looked for.
QUOTED = 400  # Characters of a line that are kept as evidence.

_TRACKER = "wandb: "  # Its summary of the metrics comes after a crash too, and looks like progress.
_REPORTS = (
    Kind.STOPPING,
    Kind.KILLING,
    Kind.WORKER_FAILED,
    Kind.SOME_WORKER_FAILED,
    Kind.COMMAND_FAILED,
    Kind.MPI_ABORT,
    Kind.TASK_ENDED,
    Kind.SHELL_SAW_SIGNAL,
    Kind.WORK,
)
_NOT_A_REASON = re.compile(
    r"\s|\[?[IW]\d{3,4} |\[[IW] |frame #|Thread 0x|Extension modules|[-=*]{9}|.{0,300}?(?:Warning|WARNING|INFO)\b"
    r"|srun: Terminating|Traceback \(|Exception ignored |During handling of|The above exception|[\w.]{1,120}Error: "
)
_READS_LIKE_AN_ERROR = re.compile(
    r"(?i)\berror\b(?! rate| ?[=:] ?(?:[\d.]+(?:$|[ ,e])|none))|\b(?:fatal|failed|exception|assert\w{0,3}|invalid"
    r"|denied|cannot|can't|could not|unable to"
    r"|not found|no such file|does not exist|out of memory|aborting|is nan)\b"
)
_SHARES = {"WorkNCCL(": 8, "]: Traceback": 8}  # No healthy job prints these, and each of thousands of ranks may.
_BY_ANCHOR: dict[str, list[Pattern]] = defaultdict(list)
for _pattern in PATTERNS:
    for _anchor in _pattern.anchors:
        _BY_ANCHOR[_anchor].append(_pattern)
_ANCHORS = list(_BY_ANCHOR)
_IN_LINE = AhoCorasick(_ANCHORS, store_patterns=True)


class Reader:
    """`read` each file of a job, then take the `parsed`."""

    def __init__(self) -> None:
        self._seen: dict[Kind, dict[object, list[Match]]] = defaultdict(dict)
        self._speakers: dict[object, Place] = {}
        self._stacks = tracebacks.Stacks()
        self._spent: Counter[str] = Counter()
        self._ends: dict[str, int] = {}
        self._recent: deque[tuple[Place, str]] = deque(maxlen=LOOKED_BACK)  # Lines that nothing recognised.
        self._owed = 0  # Bytes of the next block that a stack begun in this one may reach into.
        self._cuts: dict[str, None] = {}
        self._watch([*_ANCHORS, *tracebacks.ANCHORS])

    def read(self, name: str, pieces: Iterable[str]) -> None:
        prefixes, number = Prefixes(name), 1
        self._owed = AFTER_STACK
        for block, whole in _blocks(pieces):
            for first, text in [(number, block)] if whole else self._near_anchors(block, number):
                for line_number, line in printed_lines(text, first, unwrap=whole):
                    self._take(*prefixes.split(line_number, line))
            number += block.count("\n")

    def parsed(self) -> ParsedLog:
        matches = {
            kind: sorted(chain.from_iterable(seen.values()), key=lambda one: (one.place.file, one.place.line))
            for kind, seen in self._seen.items()
        }
        cuts = list(self._cuts)
        return ParsedLog(matches, self._stacks.traces(), list(self._speakers.values()), self._ends, bool(cuts), cuts)

    def _watch(self, anchors: list[str]) -> None:
        self._watched = anchors
        self._in_block = BytesAhoCorasick([anchor.encode() for anchor in anchors], implementation=Implementation.DFA)

    def _near_anchors(self, block: str, number: int) -> Iterator[tuple[int, str]]:
        """The runs of whole lines that hold anchors, each with the number of its first line."""
        data = block.encode(errors="replace")
        runs = [[0, data.find(b"\n", self._owed) + 1 or len(data)]] if self._owed > 0 else []
        self._owed = 0
        for index, start, end in self._in_block.find_matches_as_indexes(data):
            anchor, covered = self._watched[index], runs[-1][1] if runs else 0
            reach = end + AFTER_STACK * (anchor in tracebacks.ANCHORS)
            self._owed = max(self._owed, reach - len(data))
            if reach >= covered:
                start = max(covered, data.rfind(b"\n", covered, start) + 1)
                end = data.find(b"\n", reach) + 1 or len(data)
                runs.append([runs.pop()[0] if runs and start == covered else start, end])
                self._spent[anchor] += end - start
        counted = 0
        for start, end in runs:
            number += data.count(b"\n", counted, start)
            counted = start
            yield number, data[start:end].decode(errors="replace")
        if floods := [anchor for anchor in self._watched if self._spent[anchor] > FLOOD * _SHARES.get(anchor, 1)]:
            self._watch([anchor for anchor in self._watched if anchor not in floods])
            for anchor in floods:
                self._cuts[f"'{anchor.strip()}' floods the log: later ones were read only at each file's end."] = None

    def _take(self, place: Place, text: str) -> None:
        if not text or text.startswith(_TRACKER):
            return
        self._ends[place.file] = place.line
        if len(self._speakers) < tracebacks.MAX_SPEAKERS:
            self._speakers.setdefault((place.source, place.rank, place.local_rank), place)
        if self._stacks.feed(place, text):
            return
        anchors = _IN_LINE.find_matches_as_strings(text, overlapping=True)
        matched = False
        for pattern in dict.fromkeys(pattern for anchor in anchors for pattern in _BY_ANCHOR[anchor]):
            for found in pattern.regex.finditer(text):
                matched = True
                self._note(pattern.kind, place, text, found.groupdict())
                if pattern.kind in _REPORTS:
                    self._note_last_output(place)
                if pattern.kind is not Kind.SETTING:  # A command line has several.
                    break
        if named := HOST.search(text) if "host" in text or "NCCL" in text else None:
            self._note(Kind.HOST, place, text, named.groupdict())
        for variable in VARIABLE.finditer(text) if "=" in text and "_" in text else ():
            self._note(Kind.VARIABLE, place, "", variable.groupdict())
        lower = text.lower()  # A substring test is many times quicker than a search that ignores case.
        if "world" in lower and (size := WORLD_SIZE.search(text)):
            self._note(Kind.WORLD_SIZE, place, "", size.groupdict())
        if matched:
            return
        if "Namespace(" not in text and (progress := PROGRESS.search(text)):  # argparse's settings are no steps.
            self._note(Kind.LOOP_BEGUN if progress["done"] == "0" else Kind.PROGRESS, place, text, progress.groupdict())
            self._recent.clear()
        else:
            self._recent.append((place, text))
        if "rank" in lower and "NCCL" not in text and "[PG " not in text and (mention := MENTION.search(text)):
            self._note(Kind.MENTION, place, text, mention.groupdict())

    def _note_last_output(self, report: Place) -> None:
        """A program that calls `sys.exit`, and a library that aborts, print their reason as an ordinary line."""
        own = (
            (place, text)
            for place, text in self._recent
            if place.source.startswith(report.source) and report.follows(place)
        )
        near = ((place, text) for place, text in own if report.line - place.line < LOOKED_BACK)
        distinct = {text: place for place, text in near if not _NOT_A_REASON.match(text)}
        errors = [text for text in distinct if _READS_LIKE_AN_ERROR.search(text, 0, QUOTED)]
        for text in (errors or list(distinct))[-LAST_OUTPUT:]:
            self._note(Kind.LAST_OUTPUT, distinct[text], text, {"error": "yes" if errors else None})
        self._recent.clear()

    def _note(self, kind: Kind, place: Place, text: str, groups: dict[str, str | None]) -> None:
        # A regex cannot use a name twice, so a second wording of a field has a 2 after its name.
        fields = {name.rstrip("2"): value for name, value in groups.items() if value is not None}
        key = place.file, place.source, place.rank, place.pid, _what_differs(kind, place, text, fields)
        seen = self._seen[kind]
        if key not in seen and len(seen) >= MAX_OF_A_KIND * (3 if kind is Kind.SUMMARY_ROW else 1):
            self._cuts[f"Of each kind of message, only the first {MAX_OF_A_KIND:,} distinct ones were kept."] = None
            return
        repeats = seen.setdefault(key, [])
        # A cut between words leaves no half of a secret, which redaction would not recognise.
        quoted = text if len(text) <= QUOTED else f"{text[:QUOTED].rpartition(' ')[0]} ..."
        repeats.append(Match(kind, place, quoted.strip(), fields))
        if len(repeats) > REPEATS:
            del repeats[1]


def _what_differs(kind: Kind, place: Place, text: str, fields: dict[str, str]) -> object:
    """What makes a message more than a repeat of another of its kind."""
    if kind in (Kind.PROGRESS, Kind.LOOP_BEGUN):
        return None
    if kind in (Kind.LAST_WORDS, Kind.LAST_OUTPUT):
        return text[-60:]
    if kind is Kind.SUMMARY_ROW:  # The rows of torchrun's summary mean something only in their order.
        return place.line, *fields.values()
    return tuple(fields.values())


def _blocks(pieces: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Blocks that end with a line, and whether each is to be read line by line. A short file is one block."""
    waiting: list[str] = []
    first = True
    for piece in pieces:
        if waiting:
            end = piece.find("\n") + 1
            waiting[-1] += piece[:end]
            piece = piece[end:]
        waiting.append(piece)
        if len(waiting) > 3:
            yield waiting.pop(0), first
            first = False
    yield "".join(waiting), True
