"""Follows Python tracebacks and other stacks through a log in which the lines of many ranks are interleaved."""

import re
from dataclasses import dataclass, field
from typing import Literal

from msgspec import structs

from rankcall.diagnose.crash.exceptions import gist
from rankcall.diagnose.secondary_failures import is_bystanders_error
from rankcall.logs.model import Place, Trace
from rankcall.logs.parse.patterns import PROGRESS
from rankcall.logs.parse.prefixes import MESSAGE_START
from rankcall.logs.parse.tangles import Tangle, once
from rankcall.model.calls import Frame
from rankcall.model.failures import Raised
from rankcall.model.stacks import is_own, user_frame

# torch's excepthook has an anchor of its own, so that a flood of caught exceptions does not hide one that was not.
ANCHORS = ("Traceback (most recent", "Stack trace of the failed collective:", "Fatal Python error", "]: Traceback")
DEEPEST = 100  # Frames of a stack; the innermost are kept.
OUTER = 30  # Of those, how many may be the entry and the user's own frames further out.
LONGEST_MESSAGE = 12  # Lines.
LONGEST_LINE = 2500  # Characters of a line of a message. torch gives a page of advice on one.
MAX_STRANGERS = 40  # Foreign lines after which a traceback counts as cut off.
KEPT = 64  # Stacks for each speaker: the first half and the last half.
MAX_SPEAKERS = 40_000

_HEADER = re.compile(r"Traceback \(most recent call last\)")
_FRAME = re.compile(
    r'\s*File "(?P<file>[^"]{1,1000})", line (?P<line>\d{1,9})(?:,? in (?P<function>\S+))?'
    r"|│ (?P<file2>[/<]\S{1,1000}):(?P<line2>\d{1,9}) in (?P<function2>\S+)"  # As rich draws it.
    r"|#\d+ (?P<function3>\S+) from (?P<file3>.{1,1000}):(?P<line3>\d{1,9})$"  # As the NCCL watchdog prints it.
)
_SPIED_THREAD = re.compile(r'\s*Thread \w{1,20} \((?:active|idle)[^)]{0,9}\): "MainThread"')
_SPIED_FRAME = re.compile(r"\s*(?P<function>\S{1,200}) \((?P<file>[^():]{1,1000})(?::(?P<line>\d{1,9}))?\)$")
_EXCEPTION = re.compile(r"(?P<type>(?:[A-Za-z_]\w{0,80}\.){0,12}[A-Za-z_]\w{0,80})(?:: ?(?P<message>.*))?$")
# Python writes an exception's type, colon and message one by one, so ranks that fail together mix them.
_DOUBLED = re.compile(
    r"(?:: )*(?P<types>(?P<type>[\w.]{0,120}?(?:Error|Exception))(?:(?P=type)|: ){2,})(?P<message>.*)"
)
_NAMED_LIKE_ONE = re.compile(r"(?:Error|Exception|Interrupt|Exit|Iteration|Failure|Exceeded|Found)$|[a-z]\d?\.[A-Za-z]")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
# Python reports these and carries on.
_SURVIVED = ("Exception ignored ", "Exception in thread ", "--- Logging error ---", "Error in atexit", "Process Pr")
_HYDRA = "Error executing job with overrides"
_ANNOUNCEMENTS = (*_CHAINED, *_SURVIVED, _HYDRA)
_OTHER_MESSAGE = re.compile(
    rf"{MESSAGE_START}|srun: |slurmstepd|[-=]{{20}}|Exception raised from|frame #|==> |pdsh@"
    r"|Set the environment variable HYDRA|Killing subprocess|\[\d{1,6}\]:$|Root Cause \(|\[Gloo\] |THCudaCheck"
    r"|\S{1,1000}:\d{1,9}: \w{0,40}Warning: |.{0,60}?\d\d:\d\d:\d\d.{0,80}?\b(?:INFO|WARNING|DEBUG)\b"
)

Speaker = tuple[str, int | None, int | None]


@dataclass
class _Open:
    """A stack that is being read."""

    kind: Literal["traceback", "fatal", "collective", "dump"]
    place: Place
    indent: int = 0
    start: int = 0  # The line of the first heading, if it continues another traceback.
    frames: list[Frame] = field(default_factory=list)
    causes: list[str] = field(default_factory=list)
    writers: int = 1  # Ranks without a prefix that are printing tracebacks at this moment.
    tangled: bool = False
    headless: bool = False  # Warnings and debuggers also print frames without a heading.
    harmless: bool = False
    ends_program: bool = False
    follows: Trace | None = None  # The exception that this one is chained to.
    handling: bool = False  # It was raised while that one was being handled, and not from it.
    crashing: bool = False  # The frames are those of the thread that got the fatal signal.
    strangers: int = 0


class Stacks:
    def __init__(self) -> None:
        self._done: dict[Speaker, list[Trace]] = {}
        self._open: dict[Speaker, _Open] = {}
        self._message_lines: dict[Speaker, int] = {}  # Of the exception that the speaker has just printed.
        self._announced: dict[Speaker, str] = {}  # What the line before a traceback said of it.
        self._survivors: set[Speaker] = set()  # Their last traceback was of an exception that ends nothing.
        self._tangles: dict[Speaker, Tangle] = {}
        self._shared: dict[object, tuple[Frame, ...]] = {}  # Thousands of ranks print a few stacks.

    def traces(self) -> list[Trace]:
        for speaker in list(self._tangles):
            self._untangle(speaker)
        for speaker in list(self._open):
            self._abandon(speaker)
        found = [trace for traces in self._done.values() for trace in traces]
        return sorted(found, key=lambda trace: (trace.place.file, trace.place.line))

    def feed(self, place: Place, text: str) -> bool:
        """Whether the line is part of a stack. Such a line is source code, and no message."""
        speaker = place.source, place.rank, place.local_rank
        heading = "Traceback (most" in text and _HEADER.search(text)
        if tangle := self._tangles.get(speaker):
            if tangle.is_full or (tangle.all_named and _OTHER_MESSAGE.match(text)):
                self._untangle(speaker)
            else:
                tangle.add(place, text[: heading.start()] if heading else text)
                tangle.writers += bool(heading)
        if heading:
            self._begin_traceback(speaker, place, text)
        elif ANCHORS[1] in text:
            # Only the first line of a C++ log message has the rank's prefix.
            self._begin((place.source, None, place.local_rank), _Open("collective", place))
        elif text.startswith(ANCHORS[2]):
            self._begin(speaker, _Open("fatal", place))
        elif "Thread " in text[:12] and _SPIED_THREAD.match(text):
            self._begin(speaker, _Open("dump", place))
        elif frame := (self._is_dumping(speaker) and _SPIED_FRAME.match(text)) or _FRAME.match(text):
            self._add_frame(speaker, place, frame)
            return True
        elif speaker in self._open:
            return self._continue(speaker, place, text)
        else:
            self._between(speaker, place, text)
        return False

    def _untangle(self, speaker: Speaker) -> None:
        """Puts the ranks' one exception in place of what was made of their mixed lines."""
        tangle = self._tangles.pop(speaker)
        if tangle.place and (raised := tangle.raised()):
            self._open.pop(speaker, None)
            self._message_lines.pop(speaker, None)
            done = self._done.pop(speaker, [])
            self._done[speaker] = [trace for trace in done if trace.place.line < tangle.start]
            # A message that came through whole is kept, since it may name its rank's own GPU.
            mixed = (trace.raised for trace in done[len(self._done[speaker]) :] if trace.raised)
            whole = [one.message for one in mixed if len(raised.message) > 60 and gist(one)[1] == gist(raised)[1]]
            for message in [*whole, *[raised.message] * tangle.writers][: tangle.writers]:
                own = structs.replace(raised, message=message)
                self._keep(speaker, Trace("traceback", tangle.place, raised.stack, own, tangle.start))

    def _is_dumping(self, speaker: Speaker) -> bool:
        return speaker in self._open and self._open[speaker].kind == "dump"

    def _begin(self, speaker: Speaker, stack: _Open) -> None:
        self._abandon(speaker)
        self._message_lines.pop(speaker, None)
        if len(self._open) < MAX_SPEAKERS:
            self._open[speaker] = stack

    def _begin_traceback(self, speaker: Speaker, place: Place, text: str) -> None:
        current = self._open.get(speaker)
        if current and current.kind == "traceback" and place.rank is None and current.strangers < 3:
            if not current.tangled and not current.follows and not current.harmless and speaker not in self._tangles:
                self._tangles[speaker] = Tangle(current.place.line, list(current.frames), writers=2)
            current.writers += 1
            current.tangled = True
            return
        announced = self._announced.pop(speaker, "")
        stack = _Open("traceback", place, len(text) - len(text.lstrip()), ends_program=announced == _HYDRA)
        # A DataLoader and a distributed checkpoint raise an exception again, with its traceback as the message.
        from_worker = "Original Traceback" in text or "last): (RANK " in text
        follows = announced in _CHAINED or from_worker
        stack.harmless = announced in _SURVIVED or (follows and speaker in self._survivors)
        if follows and not stack.harmless and (earlier := self._done.get(speaker)):
            stack.ends_program = earlier[-1].reaches_entry if from_worker else earlier[-1].ends_program
            stack.follows, stack.handling = earlier[-1], announced == _CHAINED[0]
            if raised := earlier[-1].raised:
                own = user_frame(raised.stack) if stack.handling else None
                where = f"\n(at {own.file}:{own.line})" if own else ""
                stack.causes = [f"{raised.type}: {raised.message}{where}", *raised.causes][:4]
            stack.frames = list(reversed(earlier[-1].stack)) if from_worker else []
            stack.start = earlier.pop().start
        self._begin(speaker, stack)

    def _add_frame(self, speaker: Speaker, place: Place, found: re.Match[str]) -> None:
        if speaker not in self._open:
            if found["file3"] or (" in " in found[0] and ", in " not in found[0]):
                return  # The stack of another thread, or of a process that lives on.
            self._begin(speaker, _Open("traceback", place, max(0, found[0].find("File") - 2), headless=True))
        if stack := self._open.get(speaker):
            parts = {name.rstrip("23"): value for name, value in found.groupdict().items() if value}
            # A web page takes `<module>` for a tag, and drops it.
            function = parts.get("function", "<module>" if found.string.endswith(", in") else "")
            stack.frames.append(Frame(parts["file"].replace("\\", "/"), int(parts.get("line", 0)), function))
            stack.strangers = 0
            if len(stack.frames) > DEEPEST:
                outer = 1 if is_own(stack.frames[OUTER].file) else OUTER
                del stack.frames[outer if stack.kind == "traceback" else -1]

    def _continue(self, speaker: Speaker, place: Place, text: str) -> bool:
        stack, bare = self._open[speaker], text.lstrip()
        if stack.kind != "traceback":
            stack.strangers += 1
            if bare.startswith(("Current thread", "Thread 0x")) and not stack.crashing:
                stack.frames.clear()  # faulthandler lists every thread, and marks the one that crashed.
                stack.crashing = bare.startswith("Current")
            elif stack.frames or stack.strangers > 3:
                self._abandon(speaker)
            return False
        if bare.startswith(("│", "╰")) or (len(text) - len(bare) > stack.indent + 1 and not stack.strangers):
            if stack.frames and not stack.frames[-1].text and not stack.tangled and bare[:1] not in "^~│╰":
                stack.frames[-1] = structs.replace(stack.frames[-1], text=bare[:300])
            return True
        if stack.tangled and (doubled := _DOUBLED.fullmatch(bare[:LONGEST_LINE])):
            stack.writers = max(1, stack.writers - doubled["types"].count(doubled["type"]) + 1)
            bare = f"{doubled['type']}: {once(doubled['message'])}"
        found = _EXCEPTION.match(bare)
        raised_by_name = found and stack.frames and stack.frames[-1].text.startswith(f"raise {found['type']}")
        if found and (
            raised_by_name or _NAMED_LIKE_ONE.search(found["type"]) or (place.rank is not None and stack.frames)
        ):
            self._close(speaker, place, found)
        else:
            stack.strangers += bool(bare)
            if stack.strangers > MAX_STRANGERS:
                self._abandon(speaker)
        return False

    def _close(self, speaker: Speaker, place: Place, found: re.Match[str]) -> None:
        stack = self._open[speaker]
        frames = self._share(list(dict.fromkeys(stack.frames))[::-1] if stack.tangled else stack.frames[::-1])
        raised = Raised(found["type"], (found["message"] or "")[:LONGEST_LINE], frames, stack.causes)
        earlier = self._done.get(speaker, [])
        if stack.tangled and earlier and earlier[-1].stack is frames and earlier[-1].raised != raised:
            # The frames are those of two different errors, shuffled.
            earlier[-1], frames = _without_stack(earlier[-1]), ()
            raised = structs.replace(raised, stack=())
        stack.writers -= 1
        if not stack.writers:
            del self._open[speaker]
        if stack.harmless and raised.type != "KeyboardInterrupt":  # Ctrl-C strikes wherever a process is.
            self._survivors.add(speaker)
            return
        self._survivors.discard(speaker)
        trace = Trace("traceback", place, frames, raised, stack.start or stack.place.line, stack.ends_program)
        first = stack.follows if stack.handling else None
        if first and (first.is_ctrl_c or (_is_the_clean_ups(trace) and not _lost_a_peer(first))):
            # The clean-up failed too, as when it waits for ranks that have not left the training loop.
            self._keep(speaker, structs.replace(first, ends_program=first.ends_program or trace.reaches_entry))
        else:
            self._keep(speaker, trace)
            self._message_lines[speaker] = int(found["message"] is not None)

    def _between(self, speaker: Speaker, place: Place, text: str) -> None:
        """A line outside any stack: the rest of an exception's message, an exception alone, or neither."""
        bare = text.strip()
        if not bare:
            return
        count = self._message_lines.pop(speaker, 0)
        self._announced.pop(speaker, None)
        if bare.startswith(_ANNOUNCEMENTS):
            self._announced[speaker] = next(filter(bare.startswith, _ANNOUNCEMENTS))
        elif ": " in bare and (found := _bare_exception(bare)) and not (count and bare.startswith("nccl")):
            self._keep(speaker, Trace("bare", place, (), Raised(found["type"], found["message"][:LONGEST_LINE])))
            self._message_lines[speaker] = 1
        elif 0 < count < LONGEST_MESSAGE and not _OTHER_MESSAGE.match(bare) and not PROGRESS.search(bare):
            last = self._done[speaker][-1] if self._done.get(speaker) else None
            if last and last.raised:
                raised = structs.replace(last.raised, message=f"{last.raised.message}\n{text[:LONGEST_LINE]}")
                self._done[speaker][-1] = structs.replace(last, raised=raised)
                self._message_lines[speaker] = count + 1

    def _abandon(self, speaker: Speaker) -> None:
        stack = self._open.pop(speaker, None)
        if stack and stack.follows:  # The log is cut in a chain, whose last whole exception stands for it.
            self._keep(speaker, structs.replace(stack.follows, place=stack.place))
        elif stack and stack.frames and not stack.harmless and not stack.tangled:
            frames = self._share(stack.frames[::-1] if stack.kind == "traceback" else stack.frames)
            start = 0 if stack.headless else stack.place.line
            self._keep(
                (speaker[0], stack.place.rank, speaker[2]),
                Trace(stack.kind, stack.place, frames, None, start),
            )

    def _share(self, frames: list[Frame]) -> tuple[Frame, ...]:
        key = tuple(frames)
        return self._shared.setdefault(key, key) if len(self._shared) < 2000 else key

    def _keep(self, speaker: Speaker, trace: Trace) -> None:
        if speaker in self._done or len(self._done) < MAX_SPEAKERS:
            traces = self._done.setdefault(speaker, [])
            traces.append(trace)
            # Without prefixes, all the ranks of a node are one speaker. The first errors matter most, then the last.
            if len(traces) > KEPT:
                del traces[KEPT // 2]


def _is_the_clean_ups(trace: Trace) -> bool:
    """Whether a `finally` block failed for lack of the other ranks, or of what the failed code should have made."""
    unmade = trace.raised is not None and trace.raised.type == "UnboundLocalError"
    return unmade or _lost_a_peer(trace) or any(frame.function == "destroy_process_group" for frame in trace.stack)


def _lost_a_peer(trace: Trace) -> bool:
    return is_bystanders_error(trace.raised and structs.replace(trace.raised, causes=()))


def _bare_exception(text: str) -> re.Match[str] | None:
    found = _EXCEPTION.match(text)
    name = found["type"].rpartition(".")[2] if found else ""
    return found if found and found["message"] and re.fullmatch(r"(?:nccl)?[A-Z]\w+(?:Error|Exception)", name) else None


def _without_stack(trace: Trace) -> Trace:
    return structs.replace(trace, stack=(), raised=trace.raised and structs.replace(trace.raised, stack=()))
