"""The roll call as a state machine: nodes come and go until there is a plan, or a reason why there cannot be one."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from rankcall.coordinator.actions import EVERYONE, MAIN, Send
from rankcall.diagnose.rendezvous import roll_call
from rankcall.model.finding import Severity
from rankcall.model.plan import Member, Plan
from rankcall.model.rendezvous import NodeInfo, RollCall
from rankcall.model.request import MAX_RANKS_PER_NODE, Policy
from rankcall.wire.messages import Agreed, Leaving, Message, Notice, OtherJob, Stop, Waiting, Welcome

log = logging.getLogger(__name__)

MAX_SIGHTINGS = 5
SILENCE = 10.0  # A host that lost power must not hold its node rank against its own return.
UPDATE_EVERY = 0.5  # Nodes that come in a rush cost one broadcast, not one each.


@dataclass
class _Stray:
    """A node that looks like one of ours, but dials another port."""

    info: NodeInfo
    heard_at: float


class RollCallState:
    """Links are numbered by the driver. Once `plan` is set, `order` lists their numbers by node rank."""

    def __init__(self, own: NodeInfo, *, run_id: str, key: str, main_port: int, control_port: int) -> None:
        self._own, self._key = own, key
        self._fixed = run_id, main_port, control_port
        self._infos = {MAIN: own}
        self._addresses = {MAIN: ""}
        self._heard: dict[int, float] = {}
        self._links = {own.nonce: MAIN}
        self._strays: dict[str, _Stray] = {}
        self._sightings: list[str] = []
        self._said: Waiting | None = None
        self._update_at = 0.0
        self._conflicted = False
        self.plan: Plan | None = None
        self.order: Sequence[int] = ()
        self.stop: Stop | None = None

    @property
    def complete(self) -> bool:
        return len(self._infos) >= self._own.shape.nodes.value

    @property
    def expects_latecomers(self) -> bool:
        """Whether a conflict ended the roll call before all nodes could hear of it."""
        return self._conflicted and not self.complete

    def seats(self, link: int) -> bool:
        return link in self._infos

    def with_another_script(self) -> set[int]:
        """The node ranks, in the plan, of the nodes that run another script than the main node."""
        return {node for node, link in enumerate(self.order) if self._infos[link].script != self._own.script}

    def joined(self, link: int, info: NodeInfo, address: str, now: float) -> list[Send]:
        welcome = Send(link, Welcome(self._own.nonce))
        if info.nonce == self._own.nonce:  # Our own agent, finding out where a forwarded address leads.
            return [welcome]
        if info.job != self._own.job or not _is_sane(info):
            self.sighted(f"{info.host} ({address}) came with another job_id.")
            return [Send(link, OtherJob())]
        self._infos.pop(self._links.get(info.nonce, -1), None)  # It dialled again before we saw its link close.
        if info.command != self._own.command and (refusal := self._turn_away(link, info, list(self._infos.values()))):
            return [welcome, *refusal]
        unseated = self._unseat_visitors(info) if info.command == self._own.command and not self.stop else []
        self._infos[link], self._addresses[link], self._links[info.nonce] = info, address, link
        log.debug("%s (%s) joins, as node %s", info.host, address, info.shape.node_rank.value)
        if self.stop:
            return [welcome, Send(link, self.stop)]
        self._said, self._heard[link] = None, now
        return [welcome, *unseated, *(self._conclude() if self.complete else [])]

    def heard(self, link: int, message: Message, now: float) -> list[Send]:
        """Only the main node ends the roll call by leaving: another may be correcting its command, and come back."""
        if link != MAIN:
            self._heard[link] = now
        elif isinstance(message, Leaving) and not self.stop:
            return self._end(Stop(message.cause))
        return []

    def left(self, link: int) -> None:
        if not self.stop and (info := self._infos.pop(link, None)):
            self.sighted(f"{info.host} joined, and then left.")

    def sighted(self, sentence: str) -> None:
        if sentence not in self._sightings:
            self._sightings = [*self._sightings, sentence][-MAX_SIGHTINGS:]

    def asked(self, info: NodeInfo, now: float) -> bool:
        """Whether a node that asks on the side port looks like one that we wait for, dialling another port."""
        other_port = info.shape.main_port.value != self._own.shape.main_port.value
        if info.identity != self._own.identity or not other_port or not self._awaits(info):
            return False
        if info.host in self._strays or len(self._strays) < self._own.shape.nodes.value:
            self._strays[info.host] = _Stray(info, now)
        return True

    def tick(self, now: float) -> list[Send]:
        if self.stop or self.plan or now < self._update_at:
            return []
        self._update_at = now + UPDATE_EVERY
        silent = [link for link in self._infos if link != MAIN and now - self._heard[link] > SILENCE]
        for link in silent:
            self.left(link)
        return [Send(link, None) for link in silent] + (self._conclude() or self._wait(now))

    def _conclude(self) -> list[Send]:
        if conflict := next(roll_call.conflicts(self._evidence()), None):
            self._conflicted = True
            log.debug("the roll call ends with %s", conflict.code.value)
            return self._end(Stop(conflict))
        if not self.complete:
            return []
        self.order = self._deal()
        members, first_rank = [], 0
        for link in self.order:
            info = self._infos[link]
            members.append(Member(info.host, first_rank, info.shape.ranks.value, self._addresses[link]))
            first_rank += info.shape.ranks.value
        run_id, main_port, control_port = self._fixed
        policy = _merge([self._infos[link].policy for link in self.order])
        self.plan = Plan(run_id=run_id, members=members, main_port=main_port, control_port=control_port, policy=policy)
        return [Send(link, Agreed(self.plan, node, self._key)) for node, link in enumerate(self.order)]

    def _wait(self, now: float) -> list[Send]:
        here = {info.host for link, info in self._infos.items() if link != MAIN}
        strays = [stray for stray in self._strays.values() if stray.info.host not in here and self._awaits(stray.info)]
        asking = [stray for stray in strays if now - stray.heard_at < roll_call.IN_TOUCH_FOR]
        if strays:
            reason = roll_call.port_mismatch(self._own, [stray.info for stray in asking or strays], bool(asking))
        else:
            reason = roll_call.missing(self._evidence())
        said, self._said = self._said, Waiting(reason, found=bool(self._heard or self._strays))
        return [] if said == self._said else [Send(EVERYONE, self._said)]

    def _turn_away(self, link: int, visitor: NodeInfo, seated: Sequence[NodeInfo]) -> list[Send]:
        """A node with another command may have dialled the wrong job, which must not suffer for it."""
        if not (conflict := next(roll_call.conflicts(RollCall(nodes=[*seated, visitor])), None)):
            return []
        log.debug("%s runs another command, and is turned away with %s", visitor.host, conflict.code.value)
        self._infos.pop(link, None)
        cause = roll_call.other_job(conflict, self._own, visitor)
        return [Send(link, Stop(cause)), *(Send(seat, Notice([cause.at(Severity.WARNING)])) for seat in self._infos)]

    def _unseat_visitors(self, newcomer: NodeInfo) -> list[Send]:
        """A visitor that came first gives way to a node that runs the job's own command."""
        ours = [self._own, newcomer]
        if next(roll_call.conflicts(RollCall(nodes=ours)), None):
            return []
        visitors = [(link, info) for link, info in self._infos.items() if info.command != self._own.command]
        return [send for link, visitor in visitors for send in self._turn_away(link, visitor, ours)]

    def _deal(self) -> list[int]:
        """Nodes without a rank of their own get the free ones in the order of their names, as under c10d."""
        claims = {info.shape.node_rank.value: link for link, info in self._infos.items()} | {0: MAIN}
        undecided = [link for link, info in self._infos.items() if info.shape.node_rank.value is None and link != MAIN]
        undecided.sort(key=lambda link: self._infos[link].host, reverse=True)
        return [claims[node] if node in claims else undecided.pop() for node in range(len(self._infos))]

    def _awaits(self, info: NodeInfo) -> bool:
        node_rank = info.shape.node_rank.value
        taken = node_rank is not None and node_rank not in roll_call.unclaimed(self._evidence())
        return not (taken or self.stop or self.plan)

    def _evidence(self) -> RollCall:
        return RollCall(nodes=list(self._infos.values()), sightings=self._sightings)

    def _end(self, stop: Stop) -> list[Send]:
        self.stop = stop
        return [Send(EVERYONE, stop)]


def _is_sane(info: NodeInfo) -> bool:
    shape = info.shape
    return 1 <= shape.ranks.value <= MAX_RANKS_PER_NODE and 0 <= (shape.node_rank.value or 0) < shape.nodes.value


def _merge(policies: Sequence[Policy]) -> Policy:
    """A setting that any node has applies to the job. Where several have it, the lowest node rank wins."""
    return Policy(
        hang_timeout=next((policy.hang_timeout for policy in policies if policy.hang_timeout is not None), None),
        notice_after=next((policy.notice_after for policy in policies if policy.notice_after is not None), None),
        ignore=frozenset().union(*(policy.ignore for policy in policies)),
        stop_on=frozenset().union(*(policy.stop_on for policy in policies)),
        no_preflight=any(policy.no_preflight for policy in policies),
        max_restarts=next((policy.max_restarts for policy in policies if policy.max_restarts), 0),
    )
