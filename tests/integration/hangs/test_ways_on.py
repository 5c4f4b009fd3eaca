"""Jobs whose calls cannot finish as things stand, and that still have a way on. Real Gloo ranks."""

import pytest

from support.hangs.rig import run

THREADS = {
    "a thread that makes its first call late, while the main threads are in a cycle": """
        savers = dist.new_group([0, 1])
        def meet():
            dist.barrier(savers)
        if RANK == 0:
            meet()
        if RANK == 1:
            threading.Thread(target=lambda: (time.sleep(3), meet()), daemon=True).start()
        dist.barrier()
    """,
    "a timer that will send, while both main threads receive": """
        if RANK == 0:
            timer = threading.Timer(3, dist.send, [torch.ones(1), 1])
            timer.daemon = True
            timer.start()
        if RANK < 2:
            dist.recv(torch.ones(1), 1 - RANK)
        if RANK == 1:
            dist.send(torch.ones(1), 0)
        dist.barrier()
    """,
    "a thread that listens to a rank that is slow to exit, while the main thread saves": """
        import atexit, contextlib, ctypes
        side = dist.new_group()
        def listen():
            with contextlib.suppress(RuntimeError):
                dist.recv(torch.ones(1), 1, group=side)
        if RANK == 0:
            threading.Thread(target=listen, daemon=True).start()
        dist.barrier()
        class Slow:
            def __del__(self, sleep=time.sleep):
                sleep(3)
        sys.slow = Slow() if RANK == 1 else None
        time.sleep(5 if RANK == 0 else 0)
    """,
}


@pytest.mark.spares("collective-mismatch", "rank-left-early")
@pytest.mark.parametrize("case", THREADS)
def test_a_free_thread_is_a_way_on(tmp_path, case):
    outcome = run(tmp_path, THREADS[case], notice_after=60)
    assert outcome.succeeded, (outcome.findings, outcome.log)
    assert all(finding.code == "rank-stuck" and not finding.ranks for finding in outcome.findings), outcome.findings


def test_a_cycle_beside_a_free_thread_is_told_at_once_and_ends_at_the_hang_timeout(tmp_path):
    source = """
        threading.Thread(target=lambda: time.sleep(600), daemon=True).start()
        dist.recv(torch.ones(1), 1 - RANK)  # blame
    """
    outcome = run(tmp_path, source, world=2, notice_after=60, hang_timeout=5)
    warning, error = outcome.findings
    assert "cycle" in warning.summary and outcome.lines(warning) == outcome.marked()
    assert (warning.is_error, error.is_error) == (False, True)


TIMEOUTS = """
    import datetime
    group = dist.new_group(timeout=datetime.timedelta(seconds={seconds}))
    try:
        dist.all_reduce(torch.ones(4), group=group) if RANK else dist.barrier(group)
    except {caught}:
        {then}
    dist.barrier()
"""


def test_a_short_timeout_that_the_script_catches_is_a_way_on(tmp_path):
    outcome = run(tmp_path, TIMEOUTS.format(seconds=5, caught="(KeyError, RuntimeError)", then="pass"))
    assert outcome.succeeded, (outcome.findings, outcome.log)
    assert set(outcome.codes) == {"collective-mismatch"}


@pytest.mark.parametrize(
    ("seconds", "caught", "then"),
    [(60, "KeyboardInterrupt", "pass"), (60, "Exception", "raise"), (1800, "Exception", "pass")],
)
def test_any_other_handler_is_none(tmp_path, seconds, caught, then):
    cause = run(tmp_path, TIMEOUTS.format(seconds=seconds, caught=caught, then=then)).cause
    assert (cause.code, list(cause.ranks)) == ("collective-mismatch", [0])


HOOK = """
    earlier = sys.excepthook
    def hook(*error):
        earlier(*error)
        {}
    sys.excepthook = hook
    dist.barrier()
    time.sleep(2 if RANK == 0 else 0)
    raise StopIteration
"""


@pytest.mark.spares("rank-crashed")
@pytest.mark.parametrize("leave", ["sys.exit(0)", "raise SystemExit", "os._exit(0)"])
def test_an_exception_hook_may_exit_with_0(tmp_path, leave):
    outcome = run(tmp_path, HOOK.format(leave), world=2)
    assert outcome.succeeded and not outcome.findings, (outcome.findings, outcome.log)


@pytest.mark.parametrize("leave", ["pass", "sys.exit(3)", "raise SystemExit(3)"])
def test_after_any_other_hook_the_exception_is_the_cause(tmp_path, leave):
    cause = run(tmp_path, HOOK.format(leave), world=2).cause
    assert cause.code == "rank-crashed" and "StopIteration" in cause.summary, cause
