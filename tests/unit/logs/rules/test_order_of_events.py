"""What comes after a job's end must not hide what ended it."""

from rankcall.model.finding import Certainty

from support import log_messages as m
from support.log_messages import C10D, STEPS, torchrun_fails, traceback, watchdog
from support.logs import explain_text, verdict

RENDEZVOUS_LOST = m.launcher_error(
    "torch.distributed.elastic.rendezvous.api.RendezvousConnectionError: The connection to the C10d store has failed."
)
HANDLING = "\nDuring handling of the above exception, another exception occurred:\n\n"
WORKER_ENDED = "RuntimeError: DataLoader worker (pid 7) is killed by signal: Terminated."


def while_stopping(report, text):
    """Puts the text between torchrun's signals and its word of the failure."""
    return report.replace("E0311", f"{text}E0311", 1)


def test_launcher_that_fails_as_it_shuts_down_does_not_hide_the_time_limit(tmp_path):
    noise = m.launcher_error("OSError: [Errno 9] Bad file descriptor")
    assert verdict(explain_text(tmp_path, STEPS + m.cancelled("TIME LIMIT") + noise)) == ("interrupted", [])
    assert verdict(explain_text(tmp_path, STEPS + noise)) == ("rank-crashed", [])


def test_rendezvous_lost_after_a_rank_exited_is_not_the_cause(tmp_path):
    assert verdict(explain_text(tmp_path, torchrun_fails(1, 1) + RENDEZVOUS_LOST)) == ("rank-crashed", [1])
    assert verdict(explain_text(tmp_path, RENDEZVOUS_LOST, torchrun_fails(1, 1))) == ("rank-crashed", [1])


def test_rendezvous_lost_after_a_timeout_is_not_the_cause(tmp_path):
    cause = explain_text(tmp_path, STEPS + watchdog(1, 700) + RENDEZVOUS_LOST).findings[0]
    assert "rank 1 timed out in ALLREDUCE #700" in cause.summary


def test_rendezvous_lost_first_is_the_cause(tmp_path):
    log = STEPS + RENDEZVOUS_LOST + traceback(m.PEER_CLOSED, 1) + torchrun_fails(1, 1)
    assert verdict(explain_text(tmp_path, log)) == ("node-lost", [])


def test_next_command_of_the_script_does_not_hide_a_hang(tmp_path):
    refused = "eval.py: error: the following arguments are required: --checkpoint\n"
    assert "timed out" in explain_text(tmp_path, STEPS + watchdog(1, 700) + refused).findings[0].summary


def test_error_that_the_launchers_signal_drew_does_not_hide_the_rank_that_failed(tmp_path):
    for status, code in [(-9, "rank-killed"), (3, "rank-crashed")]:
        log = STEPS + while_stopping(torchrun_fails(2, status), traceback(WORKER_ENDED, 0))
        assert verdict(explain_text(tmp_path, log)) == (code, [2])


def test_clean_up_that_fails_does_not_hide_the_first_exception(tmp_path):
    unmade = traceback("UnboundLocalError: no value for 'trainer'", line=99)
    closing = traceback("AssertionError: no group", None, (C10D, "destroy_process_group"), line=99)
    for second in (unmade, closing):
        cause = explain_text(tmp_path, traceback("KeyError: 'lr'") + HANDLING + second).findings[0]
        assert "KeyError: 'lr'" in cause.summary
        assert cause.locations[0].line == 88


def test_exception_that_was_being_handled_keeps_its_line(tmp_path):
    log = traceback("KeyError: 'lr'") + HANDLING + traceback("ValueError: no default", line=99)
    assert "Caused by KeyError: 'lr'\n(at /home/user/train.py:88)" in explain_text(tmp_path, log).findings[0].evidence


def test_ranks_that_one_kill_struck_are_all_named(tmp_path):
    row = "[1]:\n  host      : gpu-a\n  rank      : 1 (local_rank: 1)\n  exitcode  : -9 (pid: 1001)"
    log = torchrun_fails(0, -9, ranks=2).replace("  <NO_OTHER_FAILURES>", row)
    assert verdict(explain_text(tmp_path, log)) == ("rank-killed", [0, 1])
    forced = "W0311 10:00:00.100000 900 api.py:1] Unable to shutdown process 1001 via 15, forcefully exiting via 9\n"
    assert verdict(explain_text(tmp_path, while_stopping(log, forced))) == ("rank-killed", [0])


def test_error_printed_before_a_hang_is_quoted(tmp_path):
    cause = explain_text(tmp_path, STEPS + "could not decode clip 17, skipping\n" + watchdog(1, 700)).findings[0]
    assert cause.evidence[0].endswith("could not decode clip 17, skipping")
    assert cause.certainty is Certainty.LIKELY
