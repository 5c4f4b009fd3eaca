"""Runs a generated program as Gloo would, one random move at a time, and shows it as probes would at any moment."""

import random
from collections import Counter
from dataclasses import dataclass, field

from rankcall.model.calls import CHANNELS, Call, Frame, GroupView, ThreadView, Traffic
from rankcall.model.failures import Ending
from rankcall.model.ranks import JobSnapshot, Progress, RankView

from support.hangs.programs import Step


@dataclass(eq=False)
class Issued:
    step: Step
    number: int  # Among its group's collectives, or among the transfers of its kind, peer and tag.
    done: bool = False
    waited: bool = False
    background: bool = False


@dataclass
class Lane:
    steps: tuple
    running: bool
    place: int = 0
    awaits: object = None  # An Issued, a group that is being made, "join" or "block".
    works: dict = field(default_factory=dict)

    @property
    def finished(self):
        return self.place == len(self.steps) and self.awaits is None


class Rank:
    def __init__(self, lanes):
        self.lanes = [Lane(lanes[0], True), Lane(lanes[1], False)]
        self.calls = {0: []}  # By group, from when it begins to make it.
        self.formed = {0}
        self.moves = 0

    @property
    def ended(self):
        return self.lanes[0].finished and not (self.lanes[1].running and not self.lanes[1].finished)


class Simulation:
    def __init__(self, program, seed):
        self.program, self.rng = program, random.Random(seed)
        self.ranks = [Rank(lanes) for lanes in program.lanes]

    def move(self):
        """Makes one of the moves that are possible, or returns False."""
        choices = [(rank, lane) for rank, state in enumerate(self.ranks) for lane in state.lanes if lane.running]
        for rank, state in enumerate(self.ranks):
            choices += [(rank, call) for calls in state.calls.values() for call in calls if not call.done]
        self.rng.shuffle(choices)
        return any((self._advance if isinstance(what, Lane) else self._finish)(rank, what) for rank, what in choices)

    def _counterpart(self, rank, call, other):
        step = call.step
        for theirs in self.ranks[other].calls.get(step.group, ()):
            if theirs.number != call.number:
                continue
            if step.op not in ("send", "recv") and theirs.step.op not in ("send", "recv"):
                return theirs
            if {theirs.step.op, step.op} == {"send", "recv"} and (theirs.step.peer, theirs.step.tag) == (
                rank,
                step.tag,
            ):
                return theirs
        return None

    def _finish(self, rank, call):
        step, members = call.step, self.program.groups[call.step.group]
        early = step.op in ("broadcast", "gather") and step.peer != rank  # These need only the root.
        needed = [step.peer] if early or step.op in ("send", "recv") else members
        theirs = [self._counterpart(rank, call, other) for other in needed]
        if step.in_vain:
            call.done = self.ranks[step.peer].ended and self.rng.random() < 0.1
            return self.ranks[step.peer].ended
        if None in theirs or (step.op not in ("send", "recv") and len({_form(c.step) for c in [call, *theirs]}) > 1):
            return False
        call.done = True
        self.ranks[rank].moves += step.op not in ("send", "recv")
        return True

    def _advance(self, rank, lane):
        state = self.ranks[rank]
        if lane.awaits is not None:
            return self._wake(state, lane)
        if lane.finished:
            return False
        step = lane.steps[lane.place]
        lane.place += 1
        if step.op == "new_group" and rank in self.program.groups[step.group]:
            state.calls[step.group], lane.awaits = [], step.group
            state.moves += 1
        elif step.op == "wait":
            lane.awaits = lane.works.pop(step.event, None)
        elif step.op == "start":
            state.lanes[1].running = True
        elif step.op in ("join", "block"):
            lane.awaits = step.op
        elif step.op not in ("sleep", "exit", "new_group"):
            calls = state.calls[step.group]
            calls.append(Issued(step, 1 + sum(_series(call.step) == _series(step) for call in calls)))
            calls[-1].background = lane is state.lanes[1]
            state.moves += 1
            if step.later:
                lane.works[step.event] = calls[-1]
            else:
                lane.awaits = calls[-1]
        return True

    def _wake(self, state, lane):
        awaits = lane.awaits
        if isinstance(awaits, Issued):
            ready = awaits.waited = awaits.done
        elif isinstance(awaits, int):
            ready = all(awaits in self.ranks[member].calls for member in self.program.groups[awaits])
            state.formed.update([awaits] * ready)
        else:
            ready = awaits == "join" and state.lanes[1].finished
        if ready:
            lane.awaits = None
            state.moves += 1
        return ready

    def snapshot(self):
        return JobSnapshot(world=self.program.world, ranks=[self._view(rank) for rank in range(self.program.world)])

    def progress(self):
        waiting = [any(thread.inside for thread in view.threads) for view in self.snapshot().ranks]
        return [Progress(rank, state.moves, waiting[rank], state.ended) for rank, state in enumerate(self.ranks)]

    def _view(self, rank):
        state = self.ranks[rank]
        groups, places = [], {}
        for group, issued in state.calls.items():
            collectives = [call for call in issued if _series(call.step) is None]
            transfers = [call for call in issued if call not in collectives and not call.waited]
            shown = [call for call in collectives if not call.done or call in collectives[-8:]] + transfers
            places.update({call: (len(groups), shown.index(call)) for call in transfers})
            over = Counter((call.step.peer, call.step.tag % CHANNELS, call.step.op) for call in issued if call.waited)
            channels = {key[:2] for key in over if key[2] in ("send", "recv")}
            groups.append(
                GroupView(
                    name=str(group),
                    backend="gloo",
                    members=tuple((member, member + 1, 1) for member in self.program.groups[group]),
                    issued=len(collectives) if group in state.formed else None,
                    calls=[_call(rank, call) for call in shown],
                    traffic=[Traffic(*key, over[(*key, "send")], over[(*key, "recv")]) for key in channels],
                    forming=group not in state.formed,
                )
            )
        lanes = [lane for lane in state.lanes if lane is state.lanes[0] or (lane.running and not lane.finished)]
        threads = [] if state.ended else [_thread_view(lane, places) for lane in lanes]
        return RankView(
            rank=rank,
            host=f"node{rank // 2}",
            ending=Ending(0) if state.ended else None,
            leaving=state.ended,
            stack=threads[0].stack if threads else (),
            groups=groups,
            threads=threads,
            moves=state.moves,
            activity="idle",
            still=1e6,
        )


def _series(step):
    return (step.op, step.peer, step.tag) if step.op in ("send", "recv") else None


def _form(step):
    return (step.op,) if step.op in ("barrier", "all_to_all") else (step.op, step.size, step.dtype)


def _call(rank, issued):
    step = issued.step
    if _series(step):
        return Call(op=step.op, peer=step.peer, tag=step.tag, background=issued.background)
    own = () if step.op == "barrier" else ((rank + 1 if step.op == "all_to_all" else step.size,),)
    outputs = () if step.op == "gather" and step.peer != rank else own
    stack = [Frame("job.py", step.event)]
    dtype = step.dtype if own else ""
    return Call(
        op=step.op, number=issued.number, done=issued.done, inputs=own, outputs=outputs, dtype=dtype, stack=stack
    )


def _thread_view(lane, places):
    over = isinstance(lane.awaits, Issued) and lane.awaits.done and not _series(lane.awaits.step)
    awaits = None if over else lane.awaits  # The probe asks a collective's Work; a send's or recv's does not know.
    inside = "wait" if isinstance(awaits, Issued) else "new_group" if isinstance(awaits, int) else ""
    stack = [Frame("job.py", 100_000 + lane.place)]
    transfer = places.get(awaits) if isinstance(awaits, Issued) else None
    return ThreadView(name="lane", stack=stack, inside=inside, blocked=bool(inside), transfer=transfer)


def watch(watchdog, progress, snapshot, start, seconds):
    """What a watchdog says, and when, about a job that stays as it is."""
    said = []
    for tick in range(round(seconds * 10)):
        now = start + tick / 10
        watchdog.heard(progress, now)
        findings = watchdog.judge(snapshot, now) if watchdog.wants_snapshot(now) else []
        said += [(now - start, finding) for finding in [*findings, *watchdog.remarks(now)]]
        if any(finding.is_error for finding in findings):
            break
    return said
