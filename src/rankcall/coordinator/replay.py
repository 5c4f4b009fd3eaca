"""Feeds recorded events to a new supervisor, and so to today's rules.

Today's rules may ask for a snapshot at moments at which the recorded ones did not. So a recorded answer is never
passed on as it is: it is evidence from which `_Ranks` answers whatever is asked.
"""

import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from msgspec import structs

from rankcall.coordinator.actions import Send
from rankcall.coordinator.supervisor import TICK, Supervisor
from rankcall.model.codes import Code
from rankcall.model.finding import Attempt, Certainty, Finding, Outcome, Report
from rankcall.model.plan import Plan
from rankcall.model.ranks import JobSnapshot, Progress, RankView
from rankcall.wire import messages
from rankcall.wire.events import Began, Ended, Event, Heard, Lost, Stopped, discard
from rankcall.wire.messages import Beat, Failing, Finished, Views

# All in seconds.
ANSWER_TIME = 1.0  # A node takes up to this long over a snapshot, so a recorded one that soon can be the answer.
FRESH = 0.5  # A Progress may be this old, so a view that is no older holds even if their counters differ.
QUIET = 1.5  # A node beats at least once a second. After a longer gap in all events, the coordinator was suspended.
HOLD = 10.0  # Where the recorded run stopped its ranks, they are taken to stay as they were for this long.

Adapt = Callable[[RankView], RankView]


class Replayed(NamedTuple):
    report: Report
    snapshot: JobSnapshot | None  # Behind the latest finding.
    plan: Plan
    judged: bool  # False if the run failed and today's rules name no cause.


def replay(events: Sequence[Event], adapt: Adapt = lambda view: view) -> Replayed | None:
    """What today's rules make of one node's recording; None if it is empty. Each recorded view passes `adapt` once."""
    starts = [index for index, event in enumerate(events) if isinstance(event, Began)]
    ends = [*starts[1:], len(events)]
    stretches = [_Stretch(events[start:end], adapt) for start, end in zip(starts, ends, strict=False)]
    if not stretches:
        return None
    last = stretches[-1].began
    causes: dict[tuple[str, int], Finding] = {}  # A trimmed attempt has two stretches.
    for stretch in stretches:
        if stretch.cause:
            causes.setdefault((stretch.began.plan.run_id, stretch.began.attempt), stretch.cause)
    found = causes.pop((last.plan.run_id, last.attempt), None)
    notices = {key: notice for stretch in stretches for key, notice in stretch.notices.items()}
    ended = events[-1] if isinstance(events[-1], Ended) else None
    cause = found or (_unexplained(last) if ended and ended.failed else None)
    outcome: Outcome = "failed" if cause else "ok" if ended else "running"
    report = Report(
        outcome=outcome,
        findings=[*filter(None, [cause]), *(each for each in notices.values() if not cause or each.key != cause.key)],
        attempts=[Attempt(number, each) for number, each in enumerate(causes.values())],
    )
    snapshot = next((stretch.snapshot for stretch in reversed(stretches) if stretch.snapshot), None)
    return Replayed(report, snapshot, last.plan, cause is found)


def _unexplained(began: Began) -> Finding:
    alone = "This node recorded only while it could not hear the main node. Replay the main node's run folder."
    return Finding(
        code=Code.CAUSE_UNKNOWN,
        certainty=Certainty.LIKELY,
        summary="the recorded run failed, and today's rules find no cause in its recording",
        fix=alone if began.judge else "Leave out --replay to see what was found at the time.",
    )


class _Stretch:
    """The replay of the events from one Began to the next: an attempt, or what was kept of one."""

    def __init__(self, events: Sequence[Event], adapt: Adapt) -> None:
        began = events[0]
        assert isinstance(began, Began)
        self.began, self._now = began, began.time
        self.cause: Finding | None = None
        self.snapshot: JobSnapshot | None = None
        self.notices = {each.key: each for each in began.warnings if each.code not in began.plan.policy.ignore}
        self._supervisor = Supervisor(
            began.plan, began.judge, began.linked, began.time, began.linger, discard, began.attempt, began.warnings
        )
        self._asked: dict[int, int] = {}  # By node: the number of the snapshot that it owes.
        live = list(takewhile(lambda event: not isinstance(event, Stopped | Ended), events[1:]))
        standing = [structs.replace(event, time=began.time) for event in began.standing]
        inputs = [_adapted(event, adapt) for event in [*standing, *live] if isinstance(event, Heard | Lost)]
        self._ranks = _Ranks(began.plan, inputs)
        self._feed(inputs)
        if any(isinstance(event, Stopped) for event in events):
            self._feed(_held(inputs))

    def _feed(self, events: Iterable[Heard | Lost]) -> None:
        for event in events:
            if event.time - self._now > QUIET:
                self._now = event.time - TICK
            while self._now + TICK <= event.time and not self.cause:
                self._now += TICK
                self._carry_out(self._supervisor.tick(self._now))
            if self.cause:
                return
            if isinstance(event, Lost):
                self._supervisor.lost(event.node)
            else:
                self._hear(event)

    def _hear(self, event: Heard) -> None:
        """A node answers only when it is heard from, so one that had died by then stays silent."""
        node, now = event.node, event.time
        self._ranks.hear(event.message)
        if not isinstance(event.message, Views):
            self._carry_out(self._supervisor.heard(node, event.message, now))
        if node in self._asked and (answer := self._ranks.answer(node, now)):
            self._carry_out(self._supervisor.heard(node, structs.replace(answer, number=self._asked.pop(node)), now))

    def _carry_out(self, sends: Iterable[Send]) -> None:
        for to, message in sends:
            match message:
                case messages.TakeSnapshot() if to is not None:
                    self._asked[to] = message.number
                case messages.Notice(findings):
                    ignored = self.began.plan.policy.ignore
                    self.notices |= {each.key: each for each in findings if each.code not in ignored}
                case messages.Evidence(snapshot):
                    self.snapshot = snapshot
                case messages.Stop(cause):
                    self.cause = self.cause or cause


class _Ranks:
    """What was known of each rank at each moment."""

    def __init__(self, plan: Plan, events: Sequence[Heard | Lost]) -> None:
        self._plan = plan
        self._answers: dict[int, list[tuple[float, Views]]] = {}  # By node, the oldest first.
        self._views: dict[int, list[tuple[float, RankView]]] = {}  # By rank, likewise.
        self._progress: dict[int, Progress] = {}
        self._failing: set[int] = set()
        for event in events:
            if isinstance(event, Heard) and isinstance(event.message, Views | Finished):
                if isinstance(event.message, Views):
                    self._answers.setdefault(event.node, []).append((event.time, event.message))
                for view in event.message.views:
                    self._views.setdefault(view.rank, []).append((event.time, view))

    def hear(self, message: messages.Message) -> None:
        if isinstance(message, Beat):
            self._progress |= {progress.rank: progress for progress in message.progress}
        elif isinstance(message, Failing):
            self._failing.add(message.rank)

    def answer(self, node: int, now: float) -> Views | None:
        """The node's snapshot at this moment; None if a recorded one is about to arrive."""
        answers = self._answers.get(node, [])
        following = bisect.bisect_left(answers, now, key=lambda pair: pair[0])
        if following < len(answers) and answers[following][0] - now <= ANSWER_TIME:
            return answers[following][1] if answers[following][0] == now else None
        ranks = [rank for rank in self._plan.members[node].ranks if rank in self._progress or rank in self._views]
        nearest = answers[max(0, following - 1)][1] if answers else Views(0, ())
        return structs.replace(nearest, views=[self._view(node, rank, now) for rank in ranks])

    def _view(self, node: int, rank: int, now: float) -> RankView:
        """The view before this moment or the one after it, if the rank has not changed in between."""
        views, progress = self._views.get(rank, []), self._progress.get(rank, Progress(rank))
        has_ended = progress.gone or rank in self._failing
        following = bisect.bisect_right(views, now, key=lambda pair: pair[0])
        for taken, view in views[max(0, following - 1) : following + 1]:
            if view.ending or view.raised or view.leaving:
                holds = taken <= now or has_ended
            else:
                holds = not has_ended and (view.moves == progress.moves or abs(now - taken) <= FRESH)
            if holds:
                return structs.replace(view, still=max(0, view.still + now - taken))
        return RankView(rank=rank, host=self._plan.members[node].host, moves=progress.moves, stale=True)


def _adapted(event: Heard | Lost, adapt: Adapt) -> Heard | Lost:
    if isinstance(event, Heard) and isinstance(message := event.message, Views | Finished):
        return structs.replace(event, message=structs.replace(message, views=list(map(adapt, message.views))))
    return event


def _held(events: Sequence[Heard | Lost]) -> Iterator[Heard]:
    """Further beats of the nodes that could still be heard when the recorded run stopped its ranks."""
    end = events[-1].time if events else 0
    beats: dict[int, Beat] = {}
    for event in events:
        if isinstance(event, Lost):
            beats.pop(event.node, None)
        elif isinstance(event.message, Beat) and end - event.time <= QUIET:
            beats[event.node] = event.message
    for tick in range(1, round(HOLD / TICK)):
        yield from (Heard(end + tick * TICK, node, beat) for node, beat in beats.items())
