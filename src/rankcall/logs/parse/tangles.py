"""Recovers the one exception that several ranks printed at the same moment, with no prefix to tell them apart.

Python writes a traceback in pieces: each frame, each line of source, the exception's module, its name, the colon and
the message. The ranks' pieces mix in any order. But each rank writes its own in order, so whatever follows the last
of the names is only colons and messages.
"""

import re
from dataclasses import dataclass, field

from rankcall.logs.model import Place
from rankcall.model.calls import Frame
from rankcall.model.failures import Raised

MAX_LINES = 4000
AFTER_THE_LAST = 12  # Lines of the message.

_FRAME = re.compile(r'File "([^"]{1,1000})", line (\d{1,9}), in (\S+)$')
_NAME = re.compile(r"(?<!raise )(?<![A-Z])[A-Z][A-Za-z]{0,60}?(?:Error|Exception)(?!\()")


@dataclass
class Tangle:
    start: int  # The line of the first heading.
    frames: list[Frame]  # Outermost first.
    writers: int = 1
    names: list[str] = field(default_factory=list)
    place: Place | None = None  # Of the last name.
    lines: list[str] = field(default_factory=list)  # Other than frames.
    message: list[str] = field(default_factory=list)  # What follows the last name.

    @property
    def all_named(self) -> bool:
        return len(self.names) >= self.writers

    @property
    def is_full(self) -> bool:
        return len(self.lines) > MAX_LINES or (self.all_named and len(self.message) > AFTER_THE_LAST)

    def add(self, place: Place, text: str) -> None:
        frame = _FRAME.search(text)
        text = text[: frame.start()] if frame else text
        if frame:
            self.frames.append(Frame(frame[1].replace("\\", "/"), int(frame[2]), frame[3]))
        self.lines.append(text)
        if not self.all_named and (names := list(_NAME.finditer(text))):
            names = names[: self.writers - len(self.names)]  # Any more are words of the message.
            self.names += [name[0] for name in names]
            self.place, self.message = place, [text[names[-1].end() :]]
        else:
            self.message.append(text)

    def raised(self) -> Raised | None:
        """None unless every rank raised an exception of one type, with much the same words."""
        name = min(self.names, key=len, default="")
        if len(self.names) != self.writers or not all(other.endswith(name) for other in self.names):
            return None
        first, *rest = re.sub(r"^[:\s]+", "", "\n".join(self.message)).split("\n")
        first = once(first.removesuffix(":"))
        rest = [line for line in dict.fromkeys(rest) if line.strip(": ") and first[:20] not in line]
        text = "\n".join(self.lines)
        if re.sub(r"\d+", "", text).count(re.sub(r"\d+", "", first)[:30]) < self.writers:
            return None
        modules = re.findall(rf"\b([a-z_][\w.]{{0,120}})\.{name}", text)
        module = next((f"{module}." for module in modules if text.count(module) >= self.writers), "")
        return Raised(module + name, "\n".join([first, *rest]), tuple(dict.fromkeys(self.frames))[::-1])


def once(text: str) -> str:
    """A text that is written several times in a row, once."""
    again = text.find(text[:20], 1) if len(text) >= 40 else -1
    repeated = re.fullmatch(r"(.+?)(?:(?:: )*\1)+", text) if len(text) < 200 else None
    return (text[:again] if again > 0 else repeated[1] if repeated else text).rstrip(": ")
