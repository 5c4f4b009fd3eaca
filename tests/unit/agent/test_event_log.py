"""Recording and replay, on a simulated job with a simulated clock."""

import gzip
import random
import time

import pytest
from msgspec import structs

from rankcall.agent import event_log
from rankcall.agent.event_log import EventLog
from rankcall.coordinator import watchdog
from rankcall.coordinator.replay import replay
from rankcall.coordinator.supervisor import Supervisor
from rankcall.model.calls import Call, Frame, GroupView, ThreadView
from rankcall.model.codes import Code
from rankcall.model.failures import Ending, Raised
from rankcall.model.finding import Finding, Severity
from rankcall.model.plan import Member, Plan
from rankcall.model.ranks import Progress, RankView
from rankcall.model.request import Policy
from rankcall.model.training import Bucket, Part, Print
from rankcall.wire import messages
from rankcall.wire.events import Ended, Heard

RISK = Finding(code=Code.SHM_TOO_SMALL, severity=Severity.WARNING, summary="/dev/shm is small", fix="Enlarge it.")


class Job:
    """Nodes that beat four times a second and answer each request for a snapshot."""

    def __init__(self, record, nodes=2, per_node=1, **policy):
        members = [Member(f"n{node}", node * per_node, per_node) for node in range(nodes)]
        self.plan = Plan(run_id="run", members=members, main_port=1, policy=Policy(**policy))
        self.supervisor = Supervisor(self.plan, 0, range(nodes), 0, 300, record)
        self.views = [RankView(rank=rank, host=f"n{rank // per_node}") for rank in range(self.plan.world)]
        self.now, self.cause, self.silent, self.rng = 0, None, set(), random.Random(0)
        self.blocked_at = None

    def train(self, seconds):
        for _ in range(seconds * 4):
            self.now += 0.25
            for node, member in enumerate(self.plan.members):
                # Counters that jump at random compress far worse than real ones.
                progress = [Progress(rank, *self._counters()) for rank in member.ranks]
                self.hear(node, messages.Beat(0, progress))

    def _counters(self):
        return self.rng.getrandbits(40), False, False, False, self.rng.getrandbits(40), self.rng.getrandbits(40)

    def block(self, *ops):
        """Each rank waits in its op at collective 5, or sleeps in its own code for None."""
        self.blocked_at = self.now
        for rank, op in enumerate(ops):
            stack = [Frame("job.py", 10 + ops.index(op))]
            calls = [Call(op=op, number=5, stack=stack)] if op else []
            group = GroupView(name="0", backend="gloo", members=((0, len(ops), 1),), issued=4 + len(calls), calls=calls)
            thread = ThreadView(name="main", stack=stack, inside=op or "", blocked=bool(op))
            changes = {"groups": [group], "threads": [thread], "stack": stack, "moves": 9, "activity": "idle"}
            self.views[rank] = structs.replace(self.views[rank], **changes)

    def crash(self, rank):
        self.views[rank] = structs.replace(self.views[rank], ending=Ending(1), raised=Raised("KeyError", "'labels'"))
        self.hear(0, messages.Failing(0, rank))

    def wait(self, seconds):
        for tick in range(round(seconds * 10)):
            self.now += 0.1
            for node, member in enumerate(self.plan.members):
                if tick % 2 == 0 and node not in self.silent:
                    self.hear(node, messages.Beat(0, [self._progress(self.views[rank]) for rank in member.ranks]))
            self._carry(self.supervisor.tick(self.now))
            if self.cause:
                return

    def _progress(self, view):
        waiting = any(thread.blocked for thread in view.threads)
        return Progress(view.rank, view.moves, waiting, bool(view.ending), waited=self._still() * waiting)

    def _still(self):
        return 0 if self.blocked_at is None else self.now - self.blocked_at

    def hear(self, node, message):
        self._carry(self.supervisor.heard(node, message, self.now))

    def _carry(self, sends):
        for to, message in sends:
            if isinstance(message, messages.Stop):
                self.cause = message.cause
            elif isinstance(message, messages.TakeSnapshot) and to not in self.silent:
                views = [structs.replace(self.views[rank], still=self._still()) for rank in self.plan.members[to].ranks]
                self.hear(to, messages.Views(message.number, views))


def is_trimmed(events, since, until):
    """Ended does not count: its time is the machine's uptime, and not the simulated clock's."""
    return not any(since < event.time < until for event in events if not isinstance(event, Ended))


def mismatch(record, **options):
    job = Job(record, **options)
    job.train(2)
    job.block("all_gather", "barrier")
    job.wait(8)
    return job


@pytest.fixture
def log(tmp_path):
    opened = EventLog(tmp_path, {"HF_TOKEN": "hunter2-hunter2"}, on_error=pytest.fail)
    opened.open()
    return opened


def catch_up(log):
    while log._queue:
        log._urgent.set()
        time.sleep(0.01)


def test_replay_gives_the_live_verdict():
    events = []
    job = mismatch(events.append)
    assert job.cause.code is Code.COLLECTIVE_MISMATCH
    assert replay(events).report.findings == [job.cause]


@pytest.mark.parametrize(("first", "second"), [(0.1, 0.1), (2.5, 0.4), (0.7, 4.0)])
def test_rules_that_look_at_other_moments_reach_the_same_verdict(monkeypatch, first, second):
    events = []
    job = mismatch(events.append)
    monkeypatch.setattr(watchdog, "TOTAL_AFTER", first)
    monkeypatch.setattr(watchdog, "SECOND_SNAPSHOT", second)
    assert replay(events).report.findings == [job.cause]


def test_run_that_reached_no_verdict_gets_one_from_better_rules(monkeypatch):
    events = []
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(watchdog.rules, "prove", lambda *_, **__: None)
        assert mismatch(events.append).cause is None
    assert replay(events).report.findings[0].code is Code.COLLECTIVE_MISMATCH


def test_snapshot_of_a_hang_is_no_evidence_about_an_earlier_wait(monkeypatch):
    events = []
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(watchdog.Watchdog, "wants_snapshot", lambda *_: False)
        job = Job(events.append)
        job.block("barrier", "barrier")
        job.views = [structs.replace(view, moves=3) for view in job.views]
        job.wait(4)
    healthy = len(events)
    job.train(3)
    job.block("all_gather", "barrier")
    job.wait(8)
    seen = []
    with monkeypatch.context() as spy:
        judge = watchdog.Watchdog.judge
        spy.setattr(watchdog.Watchdog, "judge", lambda *given: seen.append(given[1:]) or judge(*given))
        assert replay(events).report.findings == [job.cause]
    early = [snapshot for snapshot, now in seen if now < events[healthy].time]
    assert early and all(view.stale and not view.groups for snapshot in early for view in snapshot.ranks)


def test_node_that_fell_silent_gives_no_answer_in_the_replay():
    events = []
    job = Job(events.append, hang_timeout=8)
    job.block("barrier", "barrier")
    job.wait(2)
    job.silent = {1}
    job.wait(30)
    assert job.cause.code is Code.NODE_LOST
    assert replay(events).report.findings[0].key == job.cause.key


def test_each_recorded_view_passes_the_adapter():
    events = []
    mismatch(events.append)
    blind = replay([*events, Ended(99, True)], lambda view: structs.replace(view, groups=(), threads=(), stale=True))
    assert (blind.judged, blind.report.outcome, blind.report.findings[0].code) == (False, "failed", Code.CAUSE_UNKNOWN)


def test_long_run_of_64_ranks_stays_under_5_mb_and_replays_to_its_verdict(log, tmp_path):
    job = Job(log.recorder(), nodes=8, per_node=8)
    for minute in range(20):
        job.train(60)
        job.hear(3, messages.Notice([RISK] if minute == 2 else []))
        catch_up(log)
        assert sum(path.stat().st_size for path in tmp_path.glob("events/*")) <= 5_000_000
    job.block(*["barrier"] * 63, "all_gather")
    job.wait(8)
    log.close(True, 60)
    names = sorted(int(path.name.partition(".")[0]) for path in tmp_path.glob("events/*"))
    assert names[0] == 1 and names[1] > 3, "the middle, with the warning, must have been trimmed"
    assert sum(path.stat().st_size for path in tmp_path.glob("events/*")) <= 5_000_000
    cause, *others = replay(event_log.read(tmp_path)).report.findings
    assert (cause.key, cause.ranks) == (job.cause.key, [63])
    assert RISK.key in [finding.key for finding in others]


def test_wait_that_began_in_the_trimmed_part_still_reaches_the_hang_timeout(log, tmp_path, monkeypatch):
    monkeypatch.setattr("rankcall.record.segments.SEGMENT_BYTES", 2000)
    monkeypatch.setattr("rankcall.record.segments.MAX_BYTES", 20_000)
    job = Job(log.recorder(), hang_timeout=1200)
    job.block("barrier", None)
    while not job.cause:
        job.wait(20)
        catch_up(log)
    log.close(True, 60)
    events = event_log.read(tmp_path)
    assert is_trimmed(events, 300, 600)
    assert replay(events).report.findings[0].key == job.cause.key


def test_log_cut_off_anywhere_is_read_up_to_there(log, tmp_path):
    job = Job(log.recorder())
    job.train(20)
    job.crash(1)
    job.wait(2)
    log.close(True, 60)
    whole, (path,) = event_log.read(tmp_path), tmp_path.glob("events/*")
    assert replay(whole).report.findings[0].key == job.cause.key
    content = path.read_bytes()
    for size in range(0, len(content), 97):
        path.write_bytes(content[:size])
        events = event_log.read(tmp_path)
        assert events == whole[: len(events)]
    assert len(events) > len(whole) * 0.9


def test_recording_of_another_release_is_read_as_far_as_it_is_understood(log, tmp_path):
    job = mismatch(log.recorder())
    log.close(True, 60)
    (path,) = tmp_path.glob("events/*")
    first, *lines = gzip.decompress(path.read_bytes()).replace(b'"host":', b'"new":[1],"host":').splitlines()
    unknown = b'{"type":"Heard","time":0,"node":0,"message":{"type":"Novel"}}'
    path.write_bytes(gzip.compress(b"\n".join([first, unknown, *lines, b""])))
    assert replay(event_log.read(tmp_path)).report.findings[0].key == job.cause.key


def test_disk_that_never_answers_costs_neither_time_nor_unbounded_memory(tmp_path):
    log = EventLog(tmp_path, {}, on_error=pytest.fail)  # Never opened, as when making the folder hangs.
    record = log.recorder()
    Job(record)
    for _ in range(2 * event_log.MAX_BACKLOG):
        record(Heard(0, 0, messages.Beat()))
    assert len(log._queue) == event_log.MAX_BACKLOG


@pytest.mark.fires("weights-diverged")
def test_replicas_that_part_late_in_a_trimmed_run_are_still_compared(log, tmp_path, monkeypatch):
    monkeypatch.setattr("rankcall.record.segments.SEGMENT_BYTES", 4000)
    monkeypatch.setattr("rankcall.record.segments.MAX_BYTES", 30_000)
    job = Job(log.recorder(), stop_on=frozenset([Code.WEIGHTS_DIVERGED]))
    for rank in range(2):
        part = Part(rank=rank, key="model", kind="wrapped", size=2, signature="", buckets=[Bucket("weight", "bias", 2)])
        job.hear(rank, messages.Training(0, [part]))
    for step in range(29, 29 * 400, 29):
        job.train(1)
        for rank in range(2):
            weights = f"{rank * (step > 29 * 390):04}"
            sample = Print(rank=rank, key="model", step=step, next=step + 29, calls=step, weights=weights)
            job.hear(rank, messages.Training(0, [sample]))
        job.wait(0.1)
        if step % (29 * 10) == 0:
            catch_up(log)
        if job.cause:
            break
    log.close(True, 60)
    events = event_log.read(tmp_path)
    assert is_trimmed(events, 100, 150)
    assert replay(events).report.findings[0] == job.cause
