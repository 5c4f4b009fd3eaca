"""Puts the logs of `rankcall test` together. A stage has passed only if every rank has said so."""

from collections.abc import Mapping, Sequence

from msgspec import structs

from rankcall.diagnose.network.matrix import peers
from rankcall.model import words
from rankcall.model.measurements import Pair, Point, Stage
from rankcall.model.plan import Plan
from rankcall.model.selftest import Event, Run

SLOWEST_LINK = 25e6  # Bytes a second: a fifth of gigabit Ethernet.
# How many times slower than the best of its kind a link may be. Within a node, NVLink and PCI rightly differ a lot.
SLOWER_BETWEEN_NODES, SLOWER_WITHIN_NODE = 10, 50
MAX_PAIRS = 2048

Logs = Mapping[int, Sequence[Event]]  # By rank.


def node_of_ranks(plan: Plan) -> list[int]:
    return [node for node, member in enumerate(plan.members) for _ in member.ranks]


def rounds(plan: Plan, all_rails: bool) -> list[list[tuple[int, int]]]:
    """Pairs of ranks to try, in rounds within which no two share a rank or a node's network.

    Between nodes, ranks pair up by local rank, since each GPU may have an adapter of its own.
    """
    wanted: list[tuple[tuple[int, int], set[object]]] = []
    for node, member in enumerate(plan.members):
        within = [(a, b) for a in range(member.count) for b in peers(a, member.count) if a < b]
        wanted += [((member.ranks[a], member.ranks[b]), set()) for a, b in within]
        for other in (peer for peer in peers(node, len(plan.members)) if peer > node):
            rails = list(zip(member.ranks, plan.members[other].ranks, strict=False))
            wanted += [(pair, {("node", node), ("node", other)}) for pair in (rails if all_rails else rails[:1])]
    schedule: list[tuple[list[tuple[int, int]], set[object]]] = []
    for pair, networks in wanted:
        needs = {*pair, *networks}
        if not (free := next((entry for entry in schedule if not entry[1] & needs), None)):
            schedule.append(free := ([], set()))
        free[0].append(pair)
        free[1].update(needs)
    return [pairs for pairs, _ in schedule]


def merge(logs: Logs, names: Sequence[str], plan: Plan) -> Run:
    nodes, events = node_of_ranks(plan), [event for log in logs.values() for event in log]
    pairs, stages = _pairs(logs, nodes), list[Stage]()
    for name in names:
        failed = any(stage.result == "failed" for stage in stages)
        stages.append(Stage(name, "skipped", "an earlier stage failed") if failed else _stage(name, logs, plan.world))
    if "links" in names and stages[at := names.index("links")].result == "passed":
        damaged = [f"from rank {pair.source} to {pair.target}" for pair in pairs if pair.result == "corrupted"]
        reason = f"data was altered {words.listing(damaged, 3)}" if damaged else f"{len(pairs):,} directed pairs"
        stages[at] = Stage("links", "failed" if damaged else "passed", reason, stages[at].seconds)
    devices = {event.device.rank: event.device for event in events if event.device}
    return Run(
        stages=stages,
        placement=[structs.replace(devices[r], node=plan.members[nodes[r]].host) for r in sorted(devices)],
        sweep=[_point(*event.point, plan.world) for event in logs.get(0, ()) if event.point],
        pairs=sorted(pairs, key=lambda pair: pair.result == "passed")[:MAX_PAIRS],
        corrupted=any(event.corrupted or event.damaged for event in events),
        late=any(event.late for event in events),
    )


def _stage(name: str, logs: Logs, world: int) -> Stage:
    own = {rank: [event for event in log if event.stage == name] for rank, log in logs.items()}
    ends = {rank: events[-1] for rank, events in own.items() if events and events[-1].result}
    seconds = max((events[-1].at - events[0].at for events in own.values() if events), default=0)
    failures = sorted((not end.corrupted, rank, end.reason) for rank, end in ends.items() if end.result == "failed")
    late = next((event for events in own.values() for event in events if event.late), None)
    if late and all(plain for plain, _, _ in failures):
        return Stage(name, "failed", late.reason, seconds)
    if failures:
        return Stage(name, "failed", f"rank {failures[0][1]}: {failures[0][2]}", seconds)
    if silent := set(range(world)) - ends.keys():
        return Stage(name, "failed", f"{words.ranks(silent)} never finished it", seconds)
    end = next((end for end in ends.values() if end.result == "skipped"), ends[0])
    return Stage(name, end.result or "failed", end.reason, seconds)


def _point(size: int, seconds: float, world: int) -> Point:
    # In an all_reduce each rank sends and receives 2(n-1)/n of the data: see PERFORMANCE.md in nccl-tests.
    return Point(size, seconds, size / seconds, size / seconds * 2 * (world - 1) / world)


def _pairs(logs: Logs, nodes: Sequence[int]) -> list[Pair]:
    events = [(rank, event) for rank, log in logs.items() for event in log]
    speeds = {(rank, event.sent_to): event.bandwidth for rank, event in events if event.sent_to is not None}
    best = {True: 0.0, False: 0.0}
    for (source, target), speed in speeds.items():
        best[nodes[source] == nodes[target]] = max(speed, best[nodes[source] == nodes[target]])
    pairs = {}
    for (source, target), speed in speeds.items():
        within = nodes[source] == nodes[target]
        floor = best[True] / SLOWER_WITHIN_NODE if within else max(SLOWEST_LINK, best[False] / SLOWER_BETWEEN_NODES)
        pairs[source, target] = Pair(source, target, "slow" if speed < floor else "passed", speed)
    for a, b in (event.broken for _, event in events if event.broken):
        pairs |= {way: Pair(*way, "failed") for way in ((a, b), (b, a)) if way not in speeds}
    for way in (event.damaged for _, event in events if event.damaged):
        pairs[way] = Pair(*way, "corrupted", speeds.get(way, 0))
    return [pairs[way] for way in sorted(pairs)]
