"""The ranks and lines that an answer names: all that the log identifies, and no more."""

from rankcall.diagnose import candidates as usual
from rankcall.diagnose.remedies import Remedy

from support import log_messages as m
from support.log_messages import C10D, PACKAGES, STEPS, torchrun_fails, traceback, watchdog
from support.logs import explain_text, verdict

WAITING = (
    "INFO:root:Waiting in store based barrier to initialize process group for rank: {}, key: store_based_barrier_key:1 "
    "(world_size=4, worker_count=3, timeout=0:30:00)\n"
)


def cause_of(folder, log):
    return explain_text(folder, log).findings[0]


def with_frames(error, *frames):
    """Each frame is a file and its source line, outermost first."""
    inner = "".join(f'  File "{file}", line 10, in f\n    {source}\n' for file, source in frames)
    return traceback("ERROR").replace("ERROR", inner + error)


def test_bare_assertion_in_a_library_shows_its_condition(tmp_path):
    cause = cause_of(tmp_path, with_frames("AssertionError", (f"{PACKAGES}/lib/plan.py", "assert warmup < total")))
    assert cause.locations[0].line == 88
    assert "It came from lib/plan.py:10: assert warmup < total" in cause.evidence


def test_wrapper_that_passes_its_arguments_on_is_not_the_line(tmp_path):
    log = with_frames("ValueError: bad", ("/home/user/patch.py", "return original(*args, flag=True, **kwargs)"))
    assert cause_of(tmp_path, log).locations[0].file == "/home/user/train.py"


def test_users_line_survives_a_deep_recursion_in_torch(tmp_path):
    torch = [(f"{PACKAGES}/torch/fx/graph.py", "visit(node)")] * 300
    log = with_frames("RecursionError: too deep", *torch[:40], ("/home/user/model.py", "compiled(x)"), *torch)
    assert cause_of(tmp_path, log).locations[0].file == "/home/user/model.py"


def test_other_output_is_not_taken_for_the_rest_of_a_message(tmp_path):
    for other in ("/a/b.py:3: FutureWarning: old", "[app] 2025-03-11 10:00:00,1 - root - INFO - built"):
        assert other not in cause_of(tmp_path, traceback("ValueError: bad") + other).evidence


def test_ranks_at_one_line_are_one_row_though_some_lack_its_text(tmp_path):
    log = traceback("ValueError: bad", 0).replace("[rank0]:     train(model)\n", "") + traceback("ValueError: bad", 1)
    assert [(list(one.ranks), one.text) for one in cause_of(tmp_path, log).locations] == [([0, 1], "train(model)")]


def test_interrupted_job_shows_where_a_cut_traceback_stood(tmp_path):
    inner = ("/home/user/data.py", "cycle"), (f"{PACKAGES}/torch/utils/data/dataloader.py", "_try_get_data")
    cause = cause_of(tmp_path, m.signalled(2).partition("\n")[0] + "\n" + traceback("", None, *inner))
    assert cause.locations[0].file == "/home/user/data.py"
    assert "A process stood at /home/user/data.py:10, called from /home/user/train.py:88." in cause.evidence
    assert Remedy.NO_WORKERS.value in cause.fix


def test_traceback_of_an_early_warning_is_not_where_a_job_hung(tmp_path):
    assert not cause_of(tmp_path, traceback("") + "loading\n" * 50 + watchdog(1, 700)).locations


def test_rank_missing_from_the_barrier_is_named_only_if_all_the_others_are_heard(tmp_path):
    assert verdict(explain_text(tmp_path, "".join(map(WAITING.format, (0, 1, 3))))) == ("node-missing", [2])
    assert verdict(explain_text(tmp_path, "".join(map(WAITING.format, (0, 1))))) == ("node-missing", [])


def test_broadcast_without_its_sender_points_at_rank_0(tmp_path):
    cause = cause_of(tmp_path, watchdog(1, 6, "BROADCAST", 100) + watchdog(2, 6, "BROADCAST", 100))
    assert cause.fix.startswith(usual.RANK_0_ELSEWHERE.fix)
    assert any("no timeout of rank 0" in line for line in cause.evidence)


def test_rank_that_only_aborted_is_not_said_to_have_timed_out(tmp_path):
    cause = cause_of(tmp_path, STEPS + watchdog(0, 700) + torchrun_fails(1, -6, ranks=2))
    assert "rank 0 timed out" in cause.summary
    assert "Rank 1 aborted too, for a reason that is not in this log." in cause.evidence


def test_store_that_counts_each_rank_several_times_points_at_restarts(tmp_path):
    error = (
        "RuntimeError: Timed out initializing process group in store based barrier on rank: 0, for key: "
        "store_based_barrier_key:1 (world_size=2, worker_count=6, timeout=0:30:00)"
    )
    assert "--max_restarts=0" in cause_of(tmp_path, traceback(error)).fix


def test_timeout_while_the_ranks_meet_is_not_put_down_to_gpus(tmp_path):
    log = traceback("RuntimeError: Socket Timeout", None, (C10D, "init_process_group"))
    assert verdict(explain_text(tmp_path, log)) == ("node-missing", [])


def test_lost_store_points_at_its_host_unless_the_job_had_run(tmp_path):
    lost = '[rank1]:[W311 10:00:00.1 ProcessGroupNCCL.cpp:1] Failed to check the "should dump" flag on TCPStore\n'
    assert "first node's output" in cause_of(tmp_path, lost).fix
    assert verdict(explain_text(tmp_path, STEPS + lost)) is None


def test_no_memory_for_a_new_group_is_not_put_down_to_the_batch(tmp_path):
    log = m.nccl_error("Failed to CUDA calloc async 4 bytes", 0).replace("barrier", "_new_process_group_helper")
    assert cause_of(tmp_path, log).fix.startswith("`nvidia-smi`")
