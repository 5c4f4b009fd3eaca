"""Holds the ranks' training samples until the next beat, each with its rank and the user's line of source."""

import linecache
from collections import deque
from collections.abc import Callable, Iterable

from msgspec import structs

from rankcall.model.stacks import user_frame
from rankcall.model.training import Bucket, Part, Sample, Spoilt, Trouble

MAX_WAITING = 4096
LONGEST_TEXT = 200


class SampleQueue:
    def __init__(self, redact: Callable[[str], str]) -> None:
        self._redact = redact
        self._waiting: deque[Sample] = deque(maxlen=MAX_WAITING)

    def add(self, rank: int, samples: Iterable[Sample]) -> None:
        self._waiting.extend(structs.replace(self._cleaned(sample), rank=rank) for sample in samples)

    def take(self) -> list[Sample]:
        taken = list(self._waiting)
        self._waiting.clear()
        return taken

    def _clean(self, text: str) -> str:
        return self._redact(text)[:LONGEST_TEXT]

    def _cleaned(self, sample: Sample) -> Sample:
        if frame := user_frame(sample.stack):
            text = self._clean(linecache.getline(frame.file, frame.line).strip())
            frame = structs.replace(frame, file=self._redact(frame.file), function="", text=text)
        sample = structs.replace(sample, stack=[frame] if frame else ())
        match sample:
            case Part():
                buckets = [Bucket(self._clean(first), self._clean(last), size) for first, last, size in sample.buckets]
                return structs.replace(sample, buckets=buckets)
            case Spoilt():
                return structs.replace(sample, first=self._clean(sample.first))
            case Trouble():
                return structs.replace(sample, error=self._clean(sample.error))
        return sample
