"""Recordings of real NCCL ranks, played through the real probe, agent and rules."""

import time

import pytest

from gpu.judge import blamed_lines
from gpu.scenarios import MISMATCH, SCENARIOS
from support.hangs import playback, rig

BY_NAME = {scenario.name: scenario for scenario in SCENARIOS}
RECORDED = {path.name.partition(".")[0] for path in playback.RECORDINGS.glob("*.xz")}
CAPTURES = {"graphs": ".capture(1)", "mismatch-after-graph": ".capture(0)"}  # With so many collectives.
CRASHED = {"objects-out-of-step"}  # Its mismatch ends in exceptions.
HANGS = sorted(name for name in RECORDED - CRASHED if BY_NAME[name].error in (MISMATCH, "rank-left-early"))
HEALTHY = sorted(name for name in RECORDED if BY_NAME[name].job.startswith("healthy"))


def play(folder, name, moment="stalled", change="", until=None, env=None, **policy):
    """`change` is Python that alters the rank, `player`, before it takes up its recorded line."""
    source = f"player = Player({name!r}, {moment!r}, RANK, WORLD).join(){CAPTURES.get(name, '')}\n{change}\n"
    ranks = BY_NAME[name].ranks
    return rig.run(folder, source + "player.issue().stand()", ranks, until, env, recorded=True, **policy)


def after(seconds):
    deadline = time.monotonic() + seconds
    return lambda outcome: outcome.snapshots >= 3 or time.monotonic() > deadline


def check(scenario, finding):
    assert finding.code == (scenario.error or scenario.warning), finding
    assert not scenario.culprits or tuple(finding.ranks) == scenario.culprits, finding
    assert blamed_lines(scenario) <= {place.line for place in finding.locations}, finding


@pytest.mark.fires("collective-mismatch")
@pytest.mark.parametrize("name", [name for name in HANGS if BY_NAME[name].error == MISMATCH])
def test_a_recorded_mismatch_is_proven_with_its_ranks_and_lines(tmp_path, name):
    outcome = play(tmp_path, name, until=lambda outcome: outcome.findings, notice_after=30)
    assert outcome.cause and outcome.cause.certainty == "proven", (outcome.findings, outcome.log)
    check(BY_NAME[name], outcome.cause)


def test_a_recorded_mismatch_that_ends_in_an_absurd_allocation_is_named(tmp_path):
    """The other ranks read rank 1's floats as a size, and raised this in the call in which it still stands."""
    change = """if RANK != 1:
    *outer, (file, line, name) = Player("objects-out-of-step", "stalled", 1, WORLD).stack
    error = type("OutOfMemoryError", (RuntimeError,), {"__module__": "torch"})
    message = "CUDA out of memory. Tried to allocate more than 1EB memory."
    player.issue().raise_at([*outer, (file, line + 2, name)], error(message))
else:
    player.issue().stand()"""
    check(BY_NAME["objects-out-of-step"], play(tmp_path, "objects-out-of-step", change=change).cause)


@pytest.mark.fires("rank-left-early")
@pytest.mark.parametrize("name", [name for name in HANGS if BY_NAME[name].error != MISMATCH])
def test_a_rank_that_was_recorded_leaving_is_named(tmp_path, name):
    check(BY_NAME[name], play(tmp_path, name).cause)


@pytest.mark.parametrize("name", sorted(name for name in RECORDED if BY_NAME[name].warning))
def test_calls_that_differ_and_finish_are_a_warning_at_exit(tmp_path, name):
    outcome = play(tmp_path, name, "exit")
    [warning] = outcome.findings
    assert outcome.succeeded
    check(BY_NAME[name], warning)


@pytest.mark.spares("collective-mismatch", "rank-left-early", "gpu-stuck")
@pytest.mark.parametrize("name", HEALTHY)
def test_no_healthy_recording_is_accused(tmp_path, name):
    ended = play(tmp_path, name, "exit")
    assert ended.succeeded and not ended.findings, (ended.findings, ended.log)
    sleepers = [key for key, rank in playback.load(name).items() if rank["main_thread"][-1][2] == "late"]
    if sleepers:
        waiting = play(tmp_path, name, until=after(3), notice_after=1)
        assert not waiting.log
        for notice in waiting.findings:
            assert not notice.is_error and notice.code in ("rank-stuck", "rank-busy"), notice
            assert [f"stalled-rank{rank}" for rank in notice.ranks] == sleepers, notice


def notice(folder, name, change):
    return play(folder, name, change=change, until=lambda outcome: outcome.findings, notice_after=1).findings[0]


ALL_ISSUED = """
player.recorder, player.stack = (other := Player("survives-oom", "stalled", 0, WORLD)).recorder, other.stack
player.entries = player.recorder["entries"]
"""


@pytest.mark.fires("gpu-stuck")
@pytest.mark.parametrize(("timing", "ranks"), [(True, [1]), (False, [])])
def test_a_gpu_that_has_not_begun_a_call_is_named_only_where_torch_tells_that(tmp_path, timing, ranks):
    started = "if RANK != 1: player.entries[-1]['state'] = 'started'" * timing
    found = notice(tmp_path, "survives-oom", ALL_ISSUED + started)
    assert (found.code, found.is_error, list(found.ranks)) == ("gpu-stuck", False, ranks)


def test_a_mismatch_after_a_graph_that_holds_collectives_is_only_a_notice(tmp_path):
    found = notice(tmp_path, "reduce-on-main", "player.capture(1)\ntime.sleep(0.1)\nplayer.entries[:-1] = []")
    assert (found.code, found.is_error, list(found.ranks)) == ("collective-mismatch", False, [0])


def test_a_cycle_is_only_a_notice_while_a_cpu_is_free_to_issue_more(tmp_path):
    found = notice(tmp_path, "groups-cross", "player.stack[-1][1] -= 3")
    assert (found.code, found.is_error) == ("collective-mismatch", False)


def test_a_recv_whose_send_has_finished_is_no_cycle(tmp_path):
    """Each rank has sent, and its GPU is still busy with something else before it receives."""
    both_sent = "player.entries[-2]['profiling_name'] = f'nccl:send {RANK}->{1 - RANK}'"
    found = notice(tmp_path, "both-receive", both_sent)
    assert (found.code, found.is_error) == ("rank-busy", False)


DESTROYING = "player.stalled, player.stack = True, [['/venv/torch/distributed/distributed_c10d.py', 9, {!r}]]".format(
    "destroy_process_group"
)


def test_a_rank_that_blocks_in_destroy_process_group_has_left(tmp_path):
    cause = play(tmp_path, "returns-early", change=f"if RANK == 1: {DESTROYING}").cause
    assert (cause.code, list(cause.ranks)) == ("rank-left-early", [1])
    assert "destroy_process_group" in cause.summary


@pytest.mark.spares("rank-stuck")
def test_ranks_that_wait_in_destroy_process_group_for_an_upload_are_healthy(tmp_path):
    change = f"if RANK: {DESTROYING}"
    assert not play(tmp_path, "main-outlives", change=change, until=after(3), notice_after=1, hang_timeout=1).findings


READS = """
player.issue()
{}
time.sleep(0.5)
torch.dumps.clear()
time.sleep(2.5)
print(len(torch.dumps), sum(torch.dumps), flush=True)
os._exit(0)
"""


@pytest.mark.parametrize("graph", ["cuda.CUDAGraph", "accelerator.Graph"])
def test_entries_are_never_read_during_a_capture(tmp_path, graph):
    outcome = play(tmp_path, "counters-meet", change=READS.format(f"torch.{graph}().capture_begin()"))
    assert [line.split()[1] for line in outcome.log.splitlines()] == ["0", "0"]


def test_on_rocm_the_recorder_is_not_polled(tmp_path):
    change = "if RANK: os._exit(0)\n" + READS.format("")
    source = f"torch.version.hip = '7.0'\nplayer = Player('ddp', 'exit', RANK, WORLD).join()\n{change}"
    assert int(rig.run(tmp_path, source, recorded=True).log.split()[0]) <= 2
