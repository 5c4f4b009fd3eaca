"""Stalls that prove nothing, on real Gloo ranks: the notice follows the wait to its end."""

import signal

import pytest

from support.hangs.rig import run


def stalled(tmp_path, source, world=2, **settings):
    """The first notice about a job in which rank 1 runs `source` while the rest wait in a barrier."""
    body = "".join(f"    {line}\n" for line in source.splitlines())
    script = f"dist.barrier()\nif RANK == 1:\n{body}dist.barrier()  # waits"
    outcome = run(tmp_path, script, world, until=lambda outcome: outcome.findings, notice_after=3, **settings)
    notice = outcome.findings[0]
    assert list(notice.ranks) == [1], (notice, outcome.log)
    assert outcome.lines(notice) >= outcome.marked() | outcome.marked("# waits"), notice
    return notice


@pytest.mark.fires("rank-stuck")
def test_a_wait_is_followed_into_a_loader_worker(tmp_path):
    source = """
class Samples(torch.utils.data.Dataset):
    __len__ = lambda self: 4
    def __getitem__(self, index):
        time.sleep(600)  # blame
next(iter(torch.utils.data.DataLoader(Samples(), num_workers=1)))  # blame"""
    notice = stalled(tmp_path, source)
    assert (notice.code, notice.severity) == ("rank-stuck", "warning")
    assert [place.role for place in notice.locations] == ["", "loader worker", ""]


@pytest.mark.fires("rank-busy")
def test_a_rank_whose_child_process_computes_is_busy(tmp_path):
    source = "import subprocess\nsubprocess.run(['sh', '-c', 'while :; do :; done'])  # blame"
    notice = stalled(tmp_path, source)
    assert notice.code == "rank-busy"
    assert any("has started sh" in line and "working" in line for line in notice.evidence)


def test_a_rank_that_holds_the_gil_gives_its_line_and_is_not_woken(tmp_path):
    notice = stalled(tmp_path, "import ctypes\nctypes.PyDLL(None).sleep(600)  # blame")
    assert notice.code == "rank-stuck"
    assert any("GIL" in line for line in notice.evidence)


def test_a_rank_at_a_breakpoint_is_said_to_be_in_a_debugger(tmp_path):
    # Before Python 3.13 pdb stops at the next line, so that is made the same one.
    notice = stalled(tmp_path, "os.dup2(os.pipe()[0], 0)\nfor _ in range(2): breakpoint()  # blame")
    assert notice.summary.endswith("for rank 1, which is in a debugger") and "`continue`" in notice.fix


# A mutex that is locked twice, by a call that keeps the GIL, or that comes after Python's end.
WEDGES = {
    "with the GIL": "libc.pthread_mutex_lock(mutex)  # blame",
    "after its script": "libc.__cxa_atexit(libc.pthread_mutex_lock, mutex, None)\n    sys.exit()  # blame",
}


@pytest.mark.parametrize("case", WEDGES)
def test_the_last_rank_that_never_exits_is_told_with_its_line_and_not_stopped(tmp_path, case):
    source = f"""
dist.barrier()
dist.destroy_process_group()
if RANK == 1:
    import ctypes
    libc = ctypes.PyDLL(None)
    libc.calloc.restype = ctypes.c_void_p
    libc.pthread_mutex_lock(mutex := ctypes.c_void_p(libc.calloc(1, 64)))
    {WEDGES[case]}
"""
    outcome = run(tmp_path, source, 2, until=lambda outcome: outcome.findings, notice_after=1, hang_timeout=1)
    [notice] = outcome.findings
    assert (notice.code, notice.severity, notice.ranks) == ("rank-stuck", "warning", [1]), outcome.log
    assert "not exiting" in notice.summary and outcome.lines(notice) == outcome.marked()


@pytest.mark.spares("rank-stuck")
def test_last_ranks_that_wait_for_an_upload_or_a_slow_disk_are_not_accused(tmp_path):
    source = """
        import ctypes
        dist.barrier()
        dist.destroy_process_group()
        if RANK == 1:
            threading.Thread(target=time.sleep, args=(9,)).start()
        if RANK == 2:
            ctypes.PyDLL(None).sleep(9)
    """
    outcome = run(tmp_path, source, notice_after=1)
    assert outcome.succeeded and not outcome.findings, outcome.findings


def test_a_wait_for_a_file_lock_names_its_holder(tmp_path):
    source = """
        import fcntl
        lock = open("data.lock", "w")
        if RANK == 0:
            fcntl.flock(lock, fcntl.LOCK_EX)
        dist.barrier()
        fcntl.flock(lock, fcntl.LOCK_EX)
        dist.barrier()
    """
    outcome = run(tmp_path, source, 2, until=lambda outcome: outcome.findings, notice_after=1)
    assert f"Rank 1: it waits for the lock {tmp_path}/data.lock, which rank 0 holds." in outcome.findings[0].evidence


def test_a_wait_is_followed_through_the_ranks_between_and_the_end_of_it_is_told(tmp_path):
    source = """
        if RANK == 2:
            while not os.path.exists("told"):
                time.sleep(0.1)  # blame
        else:
            dist.recv(torch.ones(1), RANK + 1)
        if RANK:
            dist.send(torch.ones(1), RANK - 1)
        time.sleep(600)
    """

    def until(outcome):
        if outcome.findings:
            (tmp_path / "told").touch()
        return outcome.findings and outcome.findings[-1].severity == "note"

    outcome = run(tmp_path, source, until=until, notice_after=1)
    notice, note = outcome.findings[0], outcome.findings[-1]
    assert (notice.code, list(notice.ranks)) == ("rank-stuck", [2])
    assert outcome.lines(notice) >= outcome.marked()
    assert note.summary == "The job moves again."


@pytest.mark.fires("rank-frozen")
def test_hang_timeout_ends_a_wait_for_a_stopped_rank(tmp_path):
    source = f"if RANK == 1:\n    os.kill(os.getpid(), {int(signal.SIGSTOP)})\ndist.barrier()"
    outcome = run(tmp_path, source, hang_timeout=2)
    assert (outcome.cause.code, list(outcome.cause.ranks)) == ("rank-frozen", [1])
    assert str(outcome.pids[1]) in " ".join(outcome.cause.evidence)


def test_torchs_own_timeout_names_the_rank_that_was_waited_for(tmp_path):
    source = "dist.barrier()\nif RANK == 2:\n    queue.Queue().get()  # blame\ndist.all_reduce(torch.ones(1))"
    outcome = run(tmp_path, source, collective_timeout=4, notice_after=60)
    assert "Timed out waiting 4000ms" in outcome.log
    assert (outcome.cause.code, list(outcome.cause.ranks)) == ("rank-stuck", [2]), outcome.cause
    assert outcome.lines(outcome.cause) >= outcome.marked()


def test_roots_that_differ_are_a_notice_since_no_entry_shows_them(tmp_path):
    source = "dist.broadcast(torch.ones(1), src=RANK)"
    [notice] = run(tmp_path, source, 2, until=lambda outcome: outcome.findings, notice_after=1).findings
    assert not notice.is_error and not notice.ranks and "`src`" in notice.fix


@pytest.mark.fires("watch-degraded")
def test_without_a_recorder_stacks_still_show_both_sides(tmp_path):
    source = "if RANK:\n    dist.all_reduce(torch.ones(1))  # blame\ndist.barrier()  # blame"
    until, env = (lambda outcome: outcome.findings), {"TORCH_FR_BUFFER_SIZE": "0"}
    outcome = run(tmp_path, source, 2, until=until, env=env, notice_after=1)
    notice, note = outcome.findings
    assert not notice.is_error and outcome.lines(notice) == outcome.marked()
    assert (note.code, note.severity) == ("watch-degraded", "note") and "stacks alone" in note.summary


@pytest.mark.slow
@pytest.mark.fires("rank-slow")
def test_a_rank_that_takes_twice_as_long_is_named(tmp_path):
    source = "while True:\n    time.sleep(0.2 if RANK == 1 else 0.1)\n    dist.barrier()"
    outcome = run(tmp_path, source, until=lambda outcome: outcome.findings)
    assert [(found.code, found.ranks, found.nodes) for found in outcome.findings] == [("rank-slow", [1], ["here"])]
