"""A job in which nothing works, and one that a signal ends, through a supervisor with a simulated clock."""

import pytest
from msgspec import structs

from rankcall.coordinator.supervisor import Supervisor
from rankcall.diagnose import agent_faults
from rankcall.model.calls import Frame
from rankcall.model.codes import Code
from rankcall.model.failures import Ending
from rankcall.model.finding import Finding, Severity
from rankcall.model.nodes import GpuStatus, NodeView
from rankcall.model.plan import Member, Plan
from rankcall.model.ranks import Progress, RankView
from rankcall.model.request import Policy
from rankcall.model.status import Idleness
from rankcall.wire import messages


class Job:
    """Two nodes of one rank. A node is idle since the time in `idle_since`, or at work if it has none."""

    def __init__(self, **policy):
        plan = Plan(
            run_id="run", members=[Member(f"n{n}", n, 1) for n in range(2)], main_port=1, policy=Policy(**policy)
        )
        self.supervisor = Supervisor(plan, 0, range(2), 0, linger=300)
        stack = [Frame("train.py", 7)]
        self.views = {n: RankView(rank=n, host=f"n{n}", stack=stack, activity="idle") for n in range(2)}
        self.idle_since, self.utilization, self.answering = {0: 0, 1: 0}, 0, {0, 1}
        self.now, self.said, self.stop = 0, [], None

    def run(self, seconds):
        for _ in range(round(seconds * 10)):
            self.now += 0.1
            for node in self.views:
                since = self.idle_since.get(node)
                idleness = None if since is None else Idleness(self.now - since, {node: "rpc_wait_bit_killable"})
                self.hear(node, messages.Beat(0, [Progress(node)], idleness))
            self._carry(self.supervisor.tick(self.now))
        return [(round(at), finding.severity.value) for at, finding in self.said]

    def hear(self, node, message):
        self._carry(self.supervisor.heard(node, message, self.now))

    def _carry(self, sends):
        for to, message in sends:
            if isinstance(message, messages.Notice):
                self.said += [(self.now, finding) for finding in message.findings]
            elif isinstance(message, messages.Stop):
                self.said, self.stop = [*self.said, (self.now, message.cause)], message
            elif isinstance(message, messages.TakeSnapshot) and to in self.answering:
                node = NodeView(host=f"n{to}", gpus=[GpuStatus(index=0, utilization=self.utilization)])
                self.hear(to, messages.Views(message.number, [structs.replace(self.views[to], still=self.now)], node))


@pytest.mark.fires("job-stalled")
def test_stall_is_told_after_a_minute_then_ever_more_rarely_and_stops_the_job_at_the_hang_timeout():
    job = Job(hang_timeout=600)
    assert job.run(610) == [(60, "warning"), (180, "warning"), (540, "warning"), (600, "error")]
    assert not job.stop.final, "--max_restarts may try again"
    assert [(place.line, place.ranks) for place in job.stop.cause.locations] == [(7, [0, 1])]
    assert "Ranks 0-1 wait for a network file system." in job.stop.cause.evidence


def test_stall_that_ends_is_said_to_have_ended():
    job = Job()
    job.run(70)
    job.idle_since = {}
    assert job.run(200) == [(60, "warning"), (70, "note")]


@pytest.mark.spares("job-stalled")
@pytest.mark.parametrize("change", [{"idle_since": {0: 0}}, {"utilization": 3}, {"answering": {0}}])
def test_job_is_not_stalled_while_one_node_or_gpu_works_or_may(change):
    job = Job(hang_timeout=8)
    vars(job).update(change)
    assert job.run(100) == []


@pytest.mark.spares("job-stalled")
def test_ignored_stall_neither_prints_nor_stops():
    assert Job(hang_timeout=8, ignore=frozenset([Code.JOB_STALLED])).run(100) == []


def test_signal_waits_less_than_a_second_for_a_node_that_is_slow_to_answer():
    job = Job()
    job.idle_since, job.answering = {}, {0}
    job.run(10)
    job.hear(1, messages.Leaving(agent_faults.interrupted("n1", "SIGUSR1"), "SIGUSR1"))
    job.run(0.9)
    assert (job.stop.signal, job.stop.final, job.stop.cause.locations[0].ranks) == ("SIGUSR1", True, [0])
    job.hear(1, messages.Views(1, [job.views[1]]))
    assert job.stop.cause.locations[0].ranks == [0, 1], "a late answer still counts"


@pytest.mark.parametrize(("idle_since", "places"), [({0: 0, 1: 0}, [(7, [0, 1])]), ({}, [])])
def test_ranks_that_the_signal_has_ended_already_keep_the_line_of_a_stall_that_still_lasted(idle_since, places):
    job = Job()
    job.run(10)
    job.idle_since = idle_since
    job.run(5)
    job.views = {n: RankView(rank=n, host=f"n{n}", ending=Ending(signal="SIGTERM")) for n in range(2)}
    job.hear(0, messages.Failing(0, 0))
    job.hear(0, messages.Leaving(agent_faults.interrupted("n0", "SIGTERM")))
    cause = job.stop.cause
    assert (cause.code, [(place.line, place.ranks) for place in cause.locations]) == (Code.INTERRUPTED, places)


def test_stop_on_makes_a_final_error_of_a_warning_but_not_of_a_note():
    job = Job(stop_on=frozenset([Code.SHM_TOO_SMALL]))
    risk = Finding(code=Code.SHM_TOO_SMALL, severity=Severity.NOTE, summary="a", fix="")
    job.hear(1, messages.Notice([risk]))
    assert not job.stop
    job.hear(1, messages.Notice([structs.replace(risk, summary="b", severity=Severity.WARNING)]))
    assert (job.stop.final, job.stop.cause.summary, job.stop.cause.is_error) == (True, "b", True)
    assert Job(stop_on=frozenset([Code.JOB_STALLED])).run(200) == [(60, "error")]
