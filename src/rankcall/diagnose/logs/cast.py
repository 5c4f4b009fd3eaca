"""Works out who is who in a log: the hosts, what each launcher was told, and the rank behind a line."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from os.path import commonprefix

from rankcall.model.logs import SETTINGS, Kind, Place, Sighting, Transcript

LARGEST_WORLD = 65_536
RECORDED_AFTER = 2  # Lines from an exit code in torchrun's summary to the traceback that @record has kept.

_SETTING = {name: setting for setting, names in SETTINGS.items() for name in (setting, *names)}
_NUMBERS = ("nodes", "node_rank", "port", "ranks", "world")
_LAUNCHER_KINDS = (Kind.WORKER_FAILED, Kind.STOPPING, Kind.KILLING, Kind.SOME_WORKER_FAILED, Kind.SUMMARY)


@dataclass
class Launch:
    """What one launcher was told, and the line that shows each value."""

    voice: str
    values: dict[str, tuple[str, Sighting]] = field(default_factory=dict)

    def text(self, name: str) -> str:
        return self.values[name][0] if name in self.values else ""

    def number(self, name: str) -> int | None:
        return int(self.text(name)) if name in self.values else None


@dataclass(frozen=True)
class Row:
    """A failure in torchrun's summary."""

    place: Place  # Of its exit code.
    host: str
    rank: int
    local_rank: int
    status: int | None
    pid: int | None


class Cast:
    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self.rows = list(summary_rows(transcript))
        self.launches = _launches(transcript)
        self.hosts = self._hosts_by_voice()
        self.ranks: dict[str, set[int]] = defaultdict(set)  # By voice, from prefixes.
        for place in transcript.speakers:
            if place.rank is not None:
                self.ranks[place.voice].add(place.rank)
        self._launcher_voices = {one.place.voice for one in transcript.all(*_LAUNCHER_KINDS)}
        self.tasks_are_ranks = not self._launcher_voices and all(
            place.rank == place.task for place in transcript.speakers if None not in (place.rank, place.task)
        ) and not any((launch.number("ranks") or 1) > 1 for launch in self.launches)  # fmt: skip
        self.several_nodes = (
            len({host for hosts in self.hosts.values() for host in hosts}) > 1
            or len(self._launcher_voices) > 1
            or any((launch.number("nodes") or 1) > 1 for launch in self.launches)
            or any(row.rank != row.local_rank for row in self.rows)
        )
        start = commonprefix([place.voice for place in transcript.speakers])  # noqa: RUF071 (Cut at a slash below.)
        self._folder = start[: start.rfind("/") + 1]
        self._launch_of = {launch.voice: launch for launch in self.launches}
        self._firsts = self._first_ranks()

    def host(self, voice: str) -> str:
        """Empty unless exactly one host speaks with this voice."""
        hosts = self.hosts.get(voice, [])
        return hosts[0] if len(hosts) == 1 else ""

    def name(self, voice: str) -> str:
        """The host or, failing that, where its lines are."""
        file, _, label = voice.rpartition(" ")
        unnamed = f"task {label}" if file and label.isdecimal() else f"the node of {voice[len(self._folder) :]}"
        return self.host(voice) or unnamed

    def setting(self, voice: str, name: str) -> int | None:
        return self._launch_of[voice].number(name) if voice in self._launch_of else None

    def first_rank(self, voice: str, local_rank: int = 0) -> int | None:
        """The global rank of this voice's local rank 0."""
        if firsts := self._firsts.get(voice):
            return next(iter(firsts)) if len(firsts) == 1 else None
        node_rank, count, seen = self.setting(voice, "node_rank"), self.setting(voice, "ranks"), self.ranks.get(voice)
        if node_rank is not None and count:
            return node_rank * count
        if seen and count and max(seen) - min(seen) < count:
            return min(seen) - min(seen) % count
        return 0 if not self.several_nodes and (not seen or seen & {0, local_rank}) else None

    def rank(self, place: Place) -> int | None:
        if place.rank is not None:
            return place.rank
        if place.local_rank is not None and (first := self.first_rank(place.voice, place.local_rank)) is not None:
            return first + place.local_rank
        return place.task if self.tasks_are_ranks else None

    def world(self) -> int:
        """The least number of ranks that the settings and NCCL show."""
        sizes = [one.number("size") or 0 for one in self._transcript.all(Kind.NCCL_RANK)]
        for launch in self.launches:
            sizes.append(launch.number("world") or (launch.number("nodes") or 1) * (launch.number("ranks") or 0))
        return min(LARGEST_WORLD, max(sizes, default=0))

    def _first_ranks(self) -> dict[str, set[int]]:
        firsts: dict[str, set[int]] = defaultdict(set)
        for row in self.rows:
            firsts[row.place.voice].add(row.rank - row.local_rank)
        for place in self._transcript.speakers:
            if place.rank is not None and place.local_rank is not None and place.rank >= place.local_rank:
                firsts[place.voice].add(place.rank - place.local_rank)
        return firsts

    def _hosts_by_voice(self) -> dict[str, list[str]]:
        """A prefix or srun is believed before the lines themselves, which may name other hosts."""
        transcript = self._transcript
        by_task = {task: one["host"] for one in transcript.all(Kind.TASK_ENDED) for task in tasks(one)}
        hosts = {
            place.voice: [host]
            for place in transcript.speakers
            if (host := place.host or by_task.get(-1 if place.task is None else place.task))
        }
        own: dict[str, dict[str, str]] = defaultdict(dict)
        hinted: dict[str, dict[str, str]] = defaultdict(dict)
        for row in self.rows:
            own[row.place.voice].setdefault(short(row.host), row.host)
        for one in transcript.all(Kind.HOST):
            if "NCCL" in one.text or one.place.task is not None:
                (own if "NCCL" in one.text else hinted)[one.place.voice].setdefault(short(one["host"]), one["host"])
        return {voice: list(filter(None, names.values())) for voice, names in (hinted | own).items()} | hosts


def short(host: str) -> str:
    """torchrun prints a host's full name, and NCCL and Slurm its first label."""
    return host if host[:1].isdigit() and host.count(".") == 3 else host.partition(".")[0]


def tasks(ended: Sighting) -> list[int]:
    """The tasks of srun's `tasks 0-3,6`."""
    runs = re.findall(r"(\d{1,6})(?:-(\d{1,6}))?", ended["tasks"])
    return [task for low, high in runs for task in range(int(low), min(int(high or low), int(low) + 255) + 1)]


def summary_rows(transcript: Transcript) -> Iterator[Row]:
    hosts: dict[str, str] = {}
    begun: dict[str, Row] = {}
    for one in transcript.all(Kind.SUMMARY_ROW):
        voice = one.place.voice
        if one["host"]:
            hosts[voice] = one["host"]
        elif one["rank"] and int(one["local_rank"]) <= int(one["rank"]) < LARGEST_WORLD:
            if voice in begun:
                yield begun[voice]
            begun[voice] = Row(one.place, hosts.get(voice, ""), int(one["rank"]), int(one["local_rank"]), None, None)
        elif one["status"] and (row := begun.pop(voice, None)):
            yield Row(one.place, row.host, row.rank, row.local_rank, one.number("status"), one.number("pid"))
    yield from begun.values()


def _launches(transcript: Transcript) -> list[Launch]:
    """One for each voice, or for each torchrun that lists its settings where several share a voice."""
    found: dict[str, dict[int | None, Launch]] = defaultdict(dict)

    def note(one: Sighting, name: str, value: str, pid: int | None = None, weak: bool = False) -> None:
        if value and (name not in _NUMBERS or (value.isdecimal() and len(value) < 7)):
            launches = found[one.place.voice]
            if pid is not None and pid not in launches and None in launches:
                launches[pid] = launches.pop(None)
            key = pid if pid is not None else next(reversed(launches), None)
            values = launches.setdefault(key, Launch(one.place.voice)).values
            if not weak or name not in values:
                values[name] = value, one

    for one in transcript.all(Kind.SETTING):
        name, value = _SETTING[one["name"]], one["value"]
        pid = one.place.pid if "NCCL" not in one.text else None
        if name == "endpoint":
            address, port = value.rsplit(":", 1) if re.search(r":\d+$", value) else (value, "")
            note(one, "address", address.strip("[]"), pid)
            note(one, "port", port, pid)
        else:
            note(one, name, value, pid)
    # A launcher that gives up also shows what it was told.
    for one in transcript.all(Kind.DIAL_FAILED, Kind.NAME_UNKNOWN):
        note(one, "address", one["address"], weak=True)
        note(one, "port", one["port"], weak=True)
    for one in transcript.all(Kind.CLIENTS_MISSING):
        note(one, "node_rank", "0", weak=True)
    for one in transcript.all(Kind.KEYS_MISSING):
        # elastic/agent/server/api.py: node 0 awaits every role_info, and node N its assigned_ranks/N.
        if waiter := re.search(r"torchelastic/(?:role_info/(0), |assigned_ranks/(\d+))", one["keys"]):
            note(one, "node_rank", waiter[1] or waiter[2], weak=True)
    return [launch for launches in found.values() for launch in launches.values()]
