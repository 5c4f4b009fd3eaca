"""Works out who is who in a log: the hosts, what each launcher was told, and the rank behind a line."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from os.path import commonprefix

from rankcall.logs.model import SETTINGS, Kind, Match, ParsedLog, Place

LARGEST_WORLD = 65_536
RECORDED_AFTER = 2  # Lines from an exit code in torchrun's summary to the traceback that @record has kept.

_SETTING = {name: setting for setting, names in SETTINGS.items() for name in (setting, *names)}
_NUMBERS = ("nodes", "node_rank", "port", "ranks", "world")
_LAUNCHER_KINDS = (Kind.WORKER_FAILED, Kind.STOPPING, Kind.KILLING, Kind.SOME_WORKER_FAILED, Kind.SUMMARY)


@dataclass
class Launch:
    """What one launcher was told, and the line that shows each value."""

    source: str
    values: dict[str, tuple[str, Match]] = field(default_factory=dict)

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


class Topology:
    def __init__(self, parsed: ParsedLog) -> None:
        self._parsed = parsed
        self.rows = list(summary_rows(parsed))
        self.launches = _launches(parsed)
        self.hosts = self._hosts_by_source()
        self.ranks: dict[str, set[int]] = defaultdict(set)  # By source, from prefixes.
        for place in parsed.speakers:
            if place.rank is not None:
                self.ranks[place.source].add(place.rank)
        self._launcher_sources = {one.place.source for one in parsed.all(*_LAUNCHER_KINDS)}
        self.tasks_are_ranks = not self._launcher_sources and all(
            place.rank == place.task for place in parsed.speakers if None not in (place.rank, place.task)
        ) and not any((launch.number("ranks") or 1) > 1 for launch in self.launches)  # fmt: skip
        self.several_nodes = (
            len({host for hosts in self.hosts.values() for host in hosts}) > 1
            or len(self._launcher_sources) > 1
            or any((launch.number("nodes") or 1) > 1 for launch in self.launches)
            or any(row.rank != row.local_rank for row in self.rows)
        )
        start = commonprefix([place.source for place in parsed.speakers])  # noqa: RUF071 (Cut at a slash below.)
        self._folder = start[: start.rfind("/") + 1]
        self._launch_of = {launch.source: launch for launch in self.launches}
        self._firsts = self._first_ranks()
        self._by_pid = self._ranks_by_pid()

    def host(self, source: str) -> str:
        """Empty unless exactly one host speaks with this source."""
        hosts = self.hosts.get(source, [])
        return hosts[0] if len(hosts) == 1 else ""

    def name(self, source: str) -> str:
        """The host or, failing that, where its lines are."""
        file, _, label = source.rpartition(" ")
        unnamed = f"task {label}" if file and label.isdecimal() else f"the node of {source[len(self._folder) :]}"
        return self.host(source) or unnamed

    def setting(self, source: str, name: str) -> int | None:
        return self._launch_of[source].number(name) if source in self._launch_of else None

    def first_rank(self, source: str, local_rank: int = 0) -> int | None:
        """The global rank of this source's local rank 0."""
        if firsts := self._firsts.get(source):
            return next(iter(firsts)) if len(firsts) == 1 else None
        node_rank, count, seen = (
            self.setting(source, "node_rank"),
            self.setting(source, "ranks"),
            self.ranks.get(source),
        )
        if node_rank is not None and count:
            return node_rank * count
        if seen and count and max(seen) - min(seen) < count:
            return min(seen) - min(seen) % count
        return 0 if not self.several_nodes and (not seen or seen & {0, local_rank}) else None

    def speaker(self, one: Match) -> int | None:
        """`[Rank N]` counts within the group, so the line's prefix is believed first."""
        return rank if (rank := self.rank(one.place)) is not None else one.number("rank")

    def rank(self, place: Place) -> int | None:
        if place.rank is not None:
            return place.rank
        if place.local_rank is not None and (first := self.first_rank(place.source, place.local_rank)) is not None:
            return first + place.local_rank
        if (rank := self._by_pid.get((place.source, place.pid))) is not None:
            return rank
        return place.task if self.tasks_are_ranks else None

    def world(self) -> int:
        """The least number of ranks that the settings and NCCL show."""
        sizes = [one.number("size") or 0 for one in self._parsed.all(Kind.NCCL_RANK)]
        for launch in self.launches:
            sizes.append(launch.number("world") or (launch.number("nodes") or 1) * (launch.number("ranks") or 0))
        return min(LARGEST_WORLD, max(sizes, default=0))

    def stated_world(self) -> int:
        """The largest world size that the program printed. Most of those ranks may be on nodes whose log is absent."""
        return max((int(one["world"]) for one in self._parsed.all(Kind.WORLD_SIZE)), default=0)

    def _first_ranks(self) -> dict[str, set[int]]:
        firsts: dict[str, set[int]] = defaultdict(set)
        for row in self.rows:
            firsts[row.place.source].add(row.rank - row.local_rank)
        for place in self._parsed.speakers:
            if place.rank is not None and place.local_rank is not None and place.rank >= place.local_rank:
                firsts[place.source].add(place.rank - place.local_rank)
        return firsts

    def _ranks_by_pid(self) -> dict[tuple[str, int | None], int]:
        """From torchrun's summary, and from NCCL's largest communicator, which counts as the job does."""
        seen = [(row.place.source, row.pid, row.rank) for row in self.rows if row.pid]
        starts = self._parsed.all(Kind.NCCL_RANK)
        largest = max(self.world(), 1 + max((row.rank for row in self.rows), default=0))
        seen += [
            (one.place.source, int(one["pid"]), int(one["rank"])) for one in starts if one.number("size") == largest
        ]
        ranks: dict[tuple[str, int | None], set[int]] = defaultdict(set)
        for source, pid, rank in seen:
            ranks[source, pid].add(rank)
        return {key: min(found) for key, found in ranks.items() if len(found) == 1}  # Containers repeat pids.

    def _hosts_by_source(self) -> dict[str, list[str]]:
        """A prefix or srun is believed before the lines themselves, which may name other hosts."""
        parsed = self._parsed
        by_task = {task: one["host"] for one in parsed.all(Kind.TASK_ENDED) for task in tasks(one)}
        hosts = {
            place.source: [host]
            for place in parsed.speakers
            if (host := place.host or by_task.get(-1 if place.task is None else place.task))
        }
        own: dict[str, dict[str, str]] = defaultdict(dict)
        hinted: dict[str, dict[str, str]] = defaultdict(dict)
        for row in self.rows:
            own[row.place.source].setdefault(short(row.host), row.host)
        for one in parsed.all(Kind.HOST):
            if "NCCL" in one.text or one.place.task is not None:
                (own if "NCCL" in one.text else hinted)[one.place.source].setdefault(short(one["host"]), one["host"])
        return {source: list(filter(None, names.values())) for source, names in (hinted | own).items()} | hosts


def short(host: str) -> str:
    """torchrun prints a host's full name, and NCCL and Slurm its first label."""
    return host if host[:1].isdigit() and host.count(".") == 3 else host.partition(".")[0]


def tasks(ended: Match) -> list[int]:
    """The tasks of srun's `tasks 0-3,6`."""
    runs = re.findall(r"(\d{1,6})(?:-(\d{1,6}))?", ended["tasks"])
    return [task for low, high in runs for task in range(int(low), min(int(high or low), int(low) + 255) + 1)]


def summary_rows(parsed: ParsedLog) -> Iterator[Row]:
    hosts: dict[str, str] = {}
    begun: dict[str, Row] = {}
    for one in parsed.all(Kind.SUMMARY_ROW):
        source = one.place.source
        if one["host"]:
            hosts[source] = one["host"]
        elif one["rank"] and int(one["local_rank"]) <= int(one["rank"]) < LARGEST_WORLD:
            if source in begun:
                yield begun[source]
            begun[source] = Row(one.place, hosts.get(source, ""), int(one["rank"]), int(one["local_rank"]), None, None)
        elif one["status"] and (row := begun.pop(source, None)):
            yield Row(one.place, row.host, row.rank, row.local_rank, one.number("status"), one.number("pid"))
    yield from begun.values()


def _launches(parsed: ParsedLog) -> list[Launch]:
    """One for each source, or for each torchrun that lists its settings where several share a source."""
    found: dict[str, dict[int | None, Launch]] = defaultdict(dict)

    def note(one: Match, name: str, value: str, pid: int | None = None, weak: bool = False) -> None:
        if value and (name not in _NUMBERS or (value.isdecimal() and len(value) < 7)):
            launches = found[one.place.source]
            if pid is not None and pid not in launches and None in launches:
                launches[pid] = launches.pop(None)
            key = pid if pid is not None else next(reversed(launches), None)
            values = launches.setdefault(key, Launch(one.place.source)).values
            if not weak or name not in values:
                values[name] = value, one

    for one in parsed.all(Kind.SETTING):
        name, value = _SETTING[one["name"]], one["value"]
        pid = one.place.pid if "NCCL" not in one.text else None
        if name == "endpoint":
            address, port = value.rsplit(":", 1) if re.search(r":\d+$", value) else (value, "")
            note(one, "address", address.strip("[]"), pid)
            note(one, "port", port, pid)
        else:
            note(one, name, value, pid)
    # A launcher that gives up also shows what it was told.
    for one in parsed.all(Kind.DIAL_FAILED, Kind.NAME_UNKNOWN):
        note(one, "address", one["address"], weak=True)
        note(one, "port", one["port"], weak=True)
    for one in parsed.all(Kind.CLIENTS_MISSING):
        note(one, "node_rank", "0", weak=True)
    for one in parsed.all(Kind.KEYS_MISSING):
        # elastic/agent/server/api.py: node 0 awaits every role_info, and node N its assigned_ranks/N.
        if waiter := re.search(r"torchelastic/(?:role_info/(0), |assigned_ranks/(\d+))", one["keys"]):
            note(one, "node_rank", waiter[1] or waiter[2], weak=True)
    return [launch for launches in found.values() for launch in launches.values()]
