"""Which node sends which message. tests/integration/agent/test_unattended.py sends them to a real server."""

import pytest

from rankcall.agent import alerts
from rankcall.agent.alerts import Alerts
from rankcall.diagnose import agent_faults
from rankcall.model.codes import Code
from rankcall.model.finding import Finding, Report, Severity
from rankcall.model.plan import Member, Plan
from rankcall.model.request import Options
from rankcall.model.status import JobStatus, Pace
from rankcall.record.folder import RunFolder

from support.launching import until

STUCK = Finding(code=Code.RANK_STUCK, severity=Severity.WARNING, summary="rank 1 waits", fix="")


@pytest.fixture
def sent(monkeypatch):
    titles = []
    monkeypatch.setattr(Alerts, "_connect", lambda self: None)
    monkeypatch.setattr(Alerts, "_deliver", lambda self, title, body, kind: titles.append((self.node, title)))
    return titles


def node(number, tmp_path):
    made = Alerts(Options(notify=["json://unused"]), RunFolder(tmp_path, "a"), lambda: Report(program="a.py"), print)
    made.node, made.plan = number, Plan(run_id="", members=[Member(f"n{n}", n, 1) for n in range(3)], main_port=1)
    return made


@pytest.mark.parametrize("dead", range(3))
def test_one_of_the_living_nodes_tells_of_a_dead_launcher(sent, tmp_path, dead):
    for number in {0, 1, 2} - {dead}:
        node(number, tmp_path).close(agent_faults.died(f"n{dead}", [dead]))
    assert sent == [(1 if dead == 0 else 0, "a.py failed: node-lost")]


def test_stall_is_told_once_and_only_if_it_lasts(sent, tmp_path, monkeypatch):
    passing, lasting = node(0, tmp_path), node(0, tmp_path)
    passing.noticed(STUCK)
    timer = passing._stall
    passing.noticed(STUCK.at(Severity.NOTE))
    timer.join(60)
    assert not timer.is_alive() and sent == []
    monkeypatch.setattr(alerts, "STALLED_AFTER", 0.01)
    lasting.noticed(STUCK)
    until(lambda: sent)
    lasting.noticed(STUCK)
    lasting.close(None)
    assert [title for _, title in sent] == ["a.py has been stalled for 0.01 s: rank-stuck", "a.py finished"]


def test_unproven_mismatch_is_told_as_a_stall_only_if_the_ranks_stay_waiting(sent, tmp_path):
    mismatch, main = (
        Finding(code=Code.COLLECTIVE_MISMATCH, severity=Severity.WARNING, summary="", fix=""),
        node(0, tmp_path),
    )
    main.noticed(mismatch)
    for still, waiting in [(2, 0.5), (400, 0)]:
        main.measured(JobStatus(ranks=[Pace(rank=0, seconds_since_progress=still, waiting_share=waiting)]))
        assert main._stall is None
    for still in (301, 306):
        main.measured(JobStatus(ranks=[Pace(rank=0, seconds_since_progress=still, waiting_share=1)]))
        until(lambda: sent)
        main.noticed(mismatch)
    main.close(None)
    assert [title for _, title in sent] == ["a.py has been stalled for 5 min: collective-mismatch", "a.py finished"]
