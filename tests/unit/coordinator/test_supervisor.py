import pytest

from rankcall.coordinator import supervisor as module
from rankcall.coordinator.supervisor import Supervisor
from rankcall.coordinator.watchdog import Watchdog
from rankcall.model.codes import Code
from rankcall.model.failures import Ending, Raised
from rankcall.model.finding import Finding, Severity
from rankcall.model.plan import Member, Plan
from rankcall.model.ranks import Progress, RankView
from rankcall.wire import messages

RESET = Raised("RuntimeError", "[gloo/transport/tcp/pair.cc:537] Read error: Connection reset by peer")


class Job:
    """Three nodes of one rank, which beat and answer looks while time passes."""

    def __init__(self):
        plan = Plan(run_id="run", members=[Member(f"n{n}", n, 1) for n in range(3)], main_port=1)
        self.supervisor = Supervisor(plan, 0, range(3), 0, linger=300)
        self.views = {n: RankView(rank=n, host=f"n{n}") for n in range(3)}
        self.now, self.broadcast = 0, []

    def hear(self, node, message):
        self._carry(self.supervisor.heard(node, message, self.now))

    def fail(self, rank, raised):
        self.views[rank] = RankView(rank=rank, host=f"n{rank}", ending=Ending(1), raised=raised)
        self.hear(rank, messages.Failing(0, rank))

    def run(self, seconds):
        for _ in range(int(seconds * 10)):
            self.now += 0.1
            for node in self.views:
                self.hear(node, messages.Beat())
            self._carry(self.supervisor.tick(self.now))

    def told(self, kind):
        return [message for message in self.broadcast if isinstance(message, kind)]

    def _carry(self, sends):
        for to, message in sends:
            if to is None:
                self.broadcast.append(message)
            elif isinstance(message, messages.TakeSnapshot) and to in self.views:
                self.hear(to, messages.Views(message.number, [self.views[to]]))


def test_bystander_that_is_heard_first_is_not_blamed():
    job = Job()
    job.fail(0, RESET)
    job.run(2)
    assert not job.told(messages.Stop)
    job.fail(2, Raised("KeyError", "'labels'"))
    job.run(1)
    (stop,) = job.told(messages.Stop)
    assert (stop.cause.ranks, stop.final) == ([2], False)


@pytest.mark.parametrize(
    "news",
    [messages.Beat(0, [Progress(1, 5, waiting=True)]), messages.Failing(0, 1), messages.Status()],
    ids=lambda news: type(news).__name__,
)
def test_it_is_calm_until_a_rank_waits_or_fails_or_someone_asks(news):
    job = Job()
    job.hear(1, messages.Beat(0, [Progress(1, 5)]))
    assert job.supervisor.is_calm
    job.hear(1, news)
    assert not job.supervisor.is_calm


def test_job_with_only_bystanders_still_stops():
    job = Job()
    job.fail(0, RESET)
    job.run(5)
    assert [stop.cause.code for stop in job.told(messages.Stop)] == [Code.CAUSE_UNKNOWN]


@pytest.mark.spares("node-lost")
def test_closed_link_alone_stops_nothing():
    job = Job()
    del job.views[2]
    job.supervisor.lost(2)
    job.run(600)
    assert not job.told(messages.Stop)
    assert [notice.findings[0].code for notice in job.told(messages.Notice)] == [Code.WATCH_DEGRADED]


def test_closed_link_and_failing_ranks_are_a_lost_node_which_is_not_retried():
    job = Job()
    del job.views[2]
    job.supervisor.lost(2)
    job.fail(1, RESET)
    job.run(3)
    (stop,) = job.told(messages.Stop)
    assert (stop.cause.code, stop.cause.nodes, stop.final) == (Code.NODE_LOST, ["n2"], True)


def test_store_is_kept_for_a_node_out_of_reach_but_not_for_ever():
    job = Job()
    del job.views[2]
    for node in (0, 1):
        job.hear(node, messages.Finished(0))
    job.run(290)
    assert not job.told(messages.Over)
    job.run(20)
    assert job.told(messages.Over)


def test_settings_error_is_not_retried(monkeypatch):
    monkeypatch.setattr(module, "root_cause", lambda *_: Finding(code=Code.CONFIG_CONFLICT, summary="s", fix="f"))
    job = Job()
    job.fail(1, Raised("ValueError", ""))
    job.run(1)
    assert [stop.final for stop in job.told(messages.Stop)] == [True]


def test_restart_does_not_wait_for_ever_for_a_node_that_is_gone():
    job = Job()
    job.fail(1, Raised("ValueError", ""))
    job.run(1)
    del job.views[2]
    for node in (0, 1):
        job.hear(node, messages.Ready(1))
    job.run(20)
    assert not job.told(messages.Start)
    assert (job.told(messages.Stop)[-1].cause.nodes, job.told(messages.Stop)[-1].final) == (["n2"], True)


def test_flood_of_notices_is_not_passed_on_and_none_can_be_an_error():
    job = Job()
    job.hear(1, messages.Notice([Finding(code=Code.RANK_CRASHED, summary="forged", fix="f")]))
    for number in range(5000):
        job.hear(1, messages.Notice([Finding(code=Code.ENV_TYPO, severity=Severity.NOTE, summary=f"{number}", fix="")]))
    assert [notice.findings[0].code for notice in job.told(messages.Notice)] == [Code.ENV_TYPO] * module.MAX_WARNINGS


def test_bug_in_a_rule_costs_one_warning_and_a_failed_job_is_still_stopped(monkeypatch):
    monkeypatch.setattr(Watchdog, "wants_snapshot", lambda *_: 1 / 0)
    monkeypatch.setattr(module, "root_cause", lambda *_: 1 / 0)
    job = Job()
    job.run(10)
    assert (len(job.told(messages.Notice)), job.told(messages.Stop)) == (1, [])
    job.fail(1, Raised("ValueError", ""))
    job.run(5)
    assert "rankcall itself" in job.told(messages.Stop)[0].cause.summary


@pytest.mark.parametrize(("status", "code"), [(3, Code.RANK_CRASHED), (None, Code.RANK_LEFT_EARLY)])
def test_verdict_waits_for_the_status_of_a_leaving_rank_but_not_for_ever(status, code):
    job = Job()
    job.views[2] = RankView(rank=2, host="n2", leaving=True)
    job.fail(0, RESET)
    job.run(5)
    assert not job.told(messages.Stop)
    if status:
        job.views[2] = RankView(rank=2, host="n2", leaving=True, ending=Ending(status))
    job.run(3)
    assert [(stop.cause.code, stop.cause.ranks) for stop in job.told(messages.Stop)] == [(code, [2])]
