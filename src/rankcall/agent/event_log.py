"""Keeps a supervisor's events in the run folder, one JSON object a line, and reads them back.

Each segment starts with a Began, so that a replay can start at any segment once the ones before it are gone.
"""

import contextlib
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec
from msgspec import structs

import rankcall
from rankcall.coordinator.supervisor import MAX_WARNINGS
from rankcall.model.codes import Code
from rankcall.model.finding import Finding, Refusal
from rankcall.model.secrets import redact_all
from rankcall.model.training import Part
from rankcall.record import segments
from rankcall.record.folder import EVENTS
from rankcall.wire.events import Began, Ended, Event, Heard, Lost, Record, Stopped
from rankcall.wire.messages import Beat, Failing, Finished, Leaving, Notice, Profile, Training

WRITE_EVERY = 3.0  # Seconds between writes while the job runs as usual. Any other event is written at once.
MAX_BACKLOG = 20_000  # Events. If the disk is this far behind, new ones are dropped.
MAX_STANDING = 1024
BATCH = 256  # Events in one write, which limits how far a segment can overshoot its size.


class EventLog:
    """Recording an event only queues it; a thread of its own encodes, compresses and writes."""

    def __init__(self, node_folder: Path, secrets: Mapping[str, str], on_error: Callable[[Exception], None]) -> None:
        self._writer, self._secrets, self._on_error = segments.SegmentWriter(node_folder / EVENTS), secrets, on_error
        self._queue: deque[Event] = deque()
        self._urgent = threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._latest: object = None  # Stands for the supervisor that is being recorded.
        self._stopped = False
        # The thread's own: what a new segment must repeat.
        self._began: Began | None = None
        self._warnings: dict[object, Finding] = {}
        self._standing: dict[object, Heard | Lost] = {}

    def open(self) -> None:
        """Starts writing. Until then events are only queued, since the folder may still hold an earlier run's."""
        self._thread.start()

    def recorder(self) -> Record:
        """For one supervisor. When a second one begins, as under `watch`, the first is no longer recorded."""

        def record(event: Event) -> None:
            if isinstance(event, Began):
                self._latest, self._stopped = record, False
            if self._latest is record:
                self._put(event)

        return record

    def close(self, failed: bool, timeout: float) -> None:
        if self._latest and self._thread.is_alive():
            self._queue.append(Ended(time.monotonic(), failed))
            self._urgent.set()
            self._thread.join(timeout)

    def _put(self, event: Event) -> None:
        is_routine = isinstance(event, Heard) and isinstance(event.message, Beat | Profile | Training)
        # After a cause that the user ignores, the other ranks may beat for days and push that cause out of the log.
        if (is_routine and self._stopped) or len(self._queue) >= MAX_BACKLOG:
            return
        self._stopped = self._stopped or isinstance(event, Stopped)
        self._queue.append(event)
        if not is_routine:
            self._urgent.set()

    def _work(self) -> None:
        try:
            while True:
                self._urgent.wait(WRITE_EVERY)
                self._urgent.clear()
                while self._queue:
                    batch = [self._queue.popleft() for _ in range(min(BATCH, len(self._queue)))]
                    self._write(batch)
                    if isinstance(batch[-1], Ended):
                        return self._writer.close()
        except Exception as error:
            self._on_error(error)

    def _write(self, batch: list[Event]) -> None:
        lines = bytearray()
        for event in batch:
            if isinstance(event, Began):
                event = structs.replace(redact_all(event, self._secrets), version=rankcall.__version__)
            if not self._began or (self._writer.is_full and not lines):
                self._writer.start_segment()
                lines += _line(self._summary(event.time)) if self._began else b""
            self._note(event)
            lines += _line(event)
            if len(lines) > segments.SEGMENT_BYTES:
                self._writer.write(bytes(lines))
                lines.clear()
        if lines:
            self._writer.write(bytes(lines))

    def _note(self, event: Event) -> None:
        match event:
            case Began():
                self._began, self._standing = event, {}
                self._warnings = {finding.key: finding for finding in event.warnings}
            case Lost(_, node):
                self._standing["lost", node] = event
            case Heard(_, node, message):
                self._standing.pop(("lost", node), None)
                if isinstance(message, Failing | Finished | Leaving):
                    self._standing.setdefault((type(message), node, getattr(message, "rank", None)), event)
                for part in message.samples if isinstance(message, Training) else ():
                    if isinstance(part, Part) and len(self._standing) < MAX_STANDING:  # Later fingerprints refer to it.
                        alone = structs.replace(
                            event, message=Training(self._began.attempt if self._began else 0, [part])
                        )
                        self._standing[part.rank, part.key] = alone
                for finding in message.findings if isinstance(message, Notice) else ():
                    if len(self._warnings) < MAX_WARNINGS:
                        self._warnings.setdefault(finding.key, finding)

    def _summary(self, now: float) -> Began:
        assert self._began
        warnings, standing = list(self._warnings.values()), list(self._standing.values())
        return structs.replace(self._began, time=now, warnings=warnings, standing=standing)


def add_death(node_folder: Path, node: int, cause: Finding) -> None:
    """For the reaper of a killed launcher: ends the log with what the reaper tells the other nodes."""
    now = time.monotonic()
    with contextlib.suppress(OSError, zlib.error):
        events: list[Event] = [Heard(now, node, Leaving(cause)), Stopped(now), Ended(now, True)]
        segments.extend(node_folder / EVENTS, b"".join(map(_line, events)))


def read(node_folder: Path) -> list[Event]:
    """The events that one node recorded. A line that this release cannot read is left out."""
    decoder, previous = msgspec.json.Decoder(Event), None
    events: list[Event] = []
    try:
        for number, lines in segments.read(node_folder / EVENTS):
            for line in lines[1:] if previous == number - 1 else lines:  # Its Began only sums up the segments before.
                with contextlib.suppress(msgspec.DecodeError):
                    events.append(decoder.decode(line))
            previous = number
    except (OSError, ValueError, zlib.error) as error:
        summary = f"the recording in {node_folder / EVENTS} cannot be read: {error}"
        fix = "Copy the run folder again, or leave out --replay to see the stored report."
        raise Refusal(Finding(code=Code.CONFIG_INVALID, summary=summary, fix=fix)) from None
    return events


def _line(event: Event) -> bytes:
    return msgspec.json.encode(structs.replace(event, time=round(event.time, 3))) + b"\n"
