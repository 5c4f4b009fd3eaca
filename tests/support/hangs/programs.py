"""A seeded generator of distributed programs: legal ones, and the same with one fault put in.

A program is legal because it is one global order of events, of which each rank runs its own part. A background thread
has an order of its own, on groups of its own.
"""

import itertools
import random
from dataclasses import dataclass, replace

COLLECTIVES = ("all_reduce", "all_gather", "broadcast", "reduce", "gather", "barrier", "all_to_all")
SIZED = ("all_reduce", "all_gather")
FAULTS = ("other op", "other size", "other type", "skipped", "exits", "stuck", "recv for send")


@dataclass(frozen=True)
class Step:
    op: str  # A collective, "send", "recv", "wait", "new_group", "sleep", "start", "join", "exit" or "block".
    event: int = 0
    group: int = 0
    size: int = 1
    dtype: str = "Float"
    peer: int = 0  # Or the root.
    tag: int = 0
    later: bool = False  # Asynchronous: a "wait" with the same `event` follows.
    in_vain: bool = False  # A recv that nobody sends for. It fails, harmlessly, when its peer ends.


@dataclass(frozen=True)
class Program:
    world: int
    groups: tuple  # The members of each; the first is the default group, the second the background thread's.
    lanes: tuple  # For each rank, the steps of its main thread and those of its background thread.
    fault: str = ""
    culprit: int = -1


def legal(seed, most_ranks=8):
    rng = random.Random(seed)
    world = rng.randint(3, most_ranks)
    groups = [tuple(range(world))] * 2
    main = [[Step("new_group", group=1)] for _ in range(world)]
    side = [[] for _ in range(world)]
    events = iter(range(1, 10_000))
    _fill(rng, main, groups, [0], events, rng.randint(8, 25), may_add_groups=True)
    if rng.random() < 0.4:
        _fill(rng, side, groups, [1], events, rng.randint(1, 5), may_add_groups=False)
        starts = [rng.randint(1, len(steps)) for steps in main]
        # A thread may be started late, but may be joined only once every rank is sure to have started its own.
        for steps, start in zip(main, starts, strict=True):
            steps.insert(start, Step("start"))
            steps += [Step("barrier", next(events)), Step("join")]
    for steps in main:
        steps.append(Step("all_reduce", 10_000, size=10_000))
    return Program(world, tuple(groups), tuple(zip(map(tuple, main), map(tuple, side), strict=True)))


def with_a_way_on(seed, most_ranks=8):
    """A legal program that looks hung for a while, since a background thread has yet to send or listens in vain."""
    candidates, rng = (legal(other, most_ranks) for other in itertools.count(100 * seed)), random.Random(seed)
    program = next(each for each in candidates if Step("start") not in each.lanes[0][0])
    main, side = [list(lanes[0]) for lanes in program.lanes], [[] for _ in program.lanes]
    owner, peer = rng.sample(range(program.world), 2)
    if rng.random() < 0.5:  # Both main threads receive, and the first message comes from the thread.
        side[owner] = [Step("sleep"), Step("send", 9001, 1, peer=peer, tag=59)]
        main[owner].insert(-1, Step("recv", 9002, 1, peer=peer, tag=58))
        main[peer][-1:-1] = [Step("recv", 9001, 1, peer=owner, tag=59), Step("send", 9002, 1, peer=owner, tag=58)]
    else:  # The thread receives until its peer has gone, and catches that error.
        side[owner] = [Step("recv", 9001, 1, peer=peer, tag=59, in_vain=True)]
    main[owner].insert(rng.randint(1, len(program.lanes[owner][0]) - 1), Step("start"))
    main[owner] += [Step("sleep"), Step("join")]
    return replace(program, lanes=tuple(zip(map(tuple, main), map(tuple, side), strict=True)))


def _fill(rng, lanes, groups, usable, events, count, may_add_groups):
    pending = [[] for _ in lanes]

    def add(rank, step):
        lanes[rank].append(replace(step, later=rng.random() < 0.25))
        if lanes[rank][-1].later:
            pending[rank].append(Step("wait", step.event))

    for _ in range(count):
        event, group, kind = next(events), rng.choice(usable), rng.random()
        if kind < 0.12 and may_add_groups:
            groups.append(tuple(sorted(rng.sample(range(len(lanes)), rng.randint(2, len(lanes))))))
            usable.append(len(groups) - 1)
            for steps in lanes:
                steps.append(Step("new_group", group=usable[-1]))
        elif kind < 0.27:
            rng.choice(lanes).append(Step("sleep"))
        elif kind < 0.5:
            source, target = rng.sample(groups[group], 2)
            tag = rng.choice([0, 0, event])
            add(source, Step("send", event, group, peer=target, tag=tag))
            add(target, Step("recv", event, group, peer=source, tag=tag))
        else:
            step = Step(rng.choice(COLLECTIVES), event, group, size=event, peer=rng.choice(groups[group]))
            for rank in groups[group]:
                add(rank, step)
        for steps, waits in zip(lanes, pending, strict=True):
            while waits and rng.random() < 0.4:
                steps.append(waits.pop(rng.randrange(len(waits))))
    for steps, waits in zip(lanes, pending, strict=True):
        steps += waits


def faulty(seed, most_ranks=8):
    """The legal program of this seed with one fault in one rank's main thread, or None if it has no place for it."""
    program, rng = legal(seed, most_ranks), random.Random(-seed)
    fault, culprit = FAULTS[seed % len(FAULTS)], rng.randrange(program.world)
    steps = list(program.lanes[culprit][0])
    wanted = {"recv for send": ("send",), "exits": SIZED, "stuck": SIZED}.get(fault, SIZED)
    places = [
        index
        for index, step in enumerate(steps)
        if step.op in wanted and not step.later and (step.op == "send" or len(program.groups[step.group]) > 2)
    ]
    if not places or (fault in ("exits", "stuck", "skipped") and program.lanes[culprit][1]):
        return None
    place = rng.choice(places)
    step = steps[place]
    if fault == "exits":  # A rank that leaves with calls under way is at fault twice.
        steps[place:] = [*(Step("wait", early.event) for early in steps[:place] if early.later), Step("exit")]
    else:
        steps[place : place + 1] = {
            "other op": [replace(step, op="barrier")],
            "other size": [replace(step, size=step.size + 100)],
            "other type": [replace(step, dtype="Double")],
            "skipped": [],
            "stuck": [Step("block")],
            "recv for send": [replace(step, op="recv", tag=60)],  # No other call has this tag, even modulo 61.
        }[fault]
    lanes = tuple((tuple(steps), lanes[1]) if rank == culprit else lanes for rank, lanes in enumerate(program.lanes))
    return replace(program, lanes=lanes, fault=fault, culprit=culprit)


def script(program):
    """The program for real ranks of `rig.run`."""
    lanes = [[[vars(step) for step in lane] for lane in rank] for rank in program.lanes]
    return f"GROUPS, LANES = {program.groups!r}, {lanes!r}[RANK]\n{_INTERPRETER}"


_INTERPRETER = """
groups = {0: None}
def issue(op, group, size, dtype, peer, tag, **_):
    on, members = {"group": groups[group], "async_op": True}, GROUPS[group]
    data = torch.ones(size, dtype=torch.float64 if dtype == "Double" else None)
    parts = [data.clone() for _ in members]
    return {
        "all_reduce": lambda: dist.all_reduce(data, **on),
        "all_gather": lambda: dist.all_gather(parts, data, **on),
        "broadcast": lambda: dist.broadcast(data, peer, **on),
        "reduce": lambda: dist.reduce(data, peer, **on),
        "gather": lambda: dist.gather(data, parts if peer == RANK else None, peer, **on),
        "barrier": lambda: dist.barrier(**on),
        "all_to_all": lambda: dist.all_to_all_single(
            torch.empty(sum(members) + len(members)), torch.ones((RANK + 1) * len(members)),
            [member + 1 for member in members], [RANK + 1] * len(members), **on),
        "send": lambda: dist.isend(data, peer, groups[group], tag),
        "recv": lambda: dist.irecv(data, peer, groups[group], tag),
    }[op]()
def perform(steps):
    works = {}
    for step in steps:
        op = step["op"]
        if op == "new_group":
            groups[step["group"]] = dist.new_group(list(GROUPS[step["group"]]))
        elif op == "wait":
            works.pop(step["event"]).wait() if step["event"] in works else None
        elif op in ACTIONS:
            ACTIONS[op]()
        elif step["in_vain"]:
            try:
                issue(**step).wait()
            except RuntimeError:
                pass
        elif step["later"]:
            works[step["event"]] = issue(**step)
        else:
            issue(**step).wait()
thread = threading.Thread(target=perform, args=(LANES[1],))
naps = iter([1.6])
ACTIONS = {
    "sleep": lambda: time.sleep(next(naps, 0.05)), "start": thread.start, "join": thread.join, "exit": sys.exit,
    "block": queue.Queue().get,
}
perform(LANES[0])
"""
