"""Model-composed logs of hangs that a log cannot decide, and the order in which their usual causes are listed."""
# ruff: noqa: E501 (Messages are kept whole, so that a search finds them.)

import pytest

from rankcall.diagnose import candidates as usual
from rankcall.model.finding import Certainty

from support import log_messages as m
from support.log_messages import C10D, DONE, PACKAGES, STEPS, labelled, torchrun_fails, traceback, watchdog
from support.logs import explain_text, verdict

GRADIENTS = 7_000_000
ABORT = torchrun_fails(1, -6)
ZERO3 = "Detected DeepSpeed ZeRO-3: activating zero.init() for this model\n"
MEMBER = "Initializing distributed: GLOBAL_RANK: {}, MEMBER: {}/2\n"
SPIED = """Thread 4242 (active): "MainThread"
    {} ({}:100)
    main (train.py:40)
    <module> (train.py:88)
Thread 4243 (idle): "Thread-1"
    wait (threading.py:324)
"""


def bar(done, total, title=""):
    return f"{title}{done * 100 // total:3}%|██        | {done}/{total} [10:00<01:00,  1.00it/s]\n"


def waiting(ranks=(1, 2), number=5000, op="ALLREDUCE", size=GRADIENTS):
    return "".join(watchdog(rank, number, op, size) for rank in ranks)


def in_stack(*inner):
    return traceback(m.GLOO_TIMEOUT, 1, *inner, (C10D, "barrier"))


# fmt: off
FIRST_CAUSE = {
    "in mid-training": (usual.OTHER_PATH, bar(337, 900) + waiting()),
    "with every rank in one call": (usual.LINK_STALLED, bar(337, 900) + waiting(range(4)) + ABORT),
    "under ZeRO-3": (usual.SKIPPED_MODULE, ZERO3 + bar(337, 900) + waiting()),
    "in a gather of weights": (usual.SKIPPED_MODULE, waiting(op="_ALLGATHER_BASE")),
    "at a barrier": (usual.WORKING_ALONE, waiting(size=1)),
    "in a receive": (usual.UNMATCHED_SEND, waiting(op="RECV")),
    "at the last batch": (usual.UNEVEN_STEPS, bar(899, 900, "Epoch 1: ") + waiting()),
    "at a whole epoch of Trainer's": (usual.UNEVEN_STEPS, "{'loss': 1.6, 'epoch': 1.0}\n" + bar(301, 903) + waiting()),
    "at a round step": (usual.SAVE_ON_ONE_RANK, bar(500, 900) + waiting()),
    "in an evaluation": (usual.ONE_RANK_CALL, STEPS + bar(3, 90, "Validation: ") + waiting()),
    "after the training": (usual.SAVE_ON_ONE_RANK, STEPS + DONE + waiting([0], size=1)),
    "while tokenizing": (usual.PREPARING, bar(40, 90, "Map: ") + waiting(number=1, size=1)),
    "in the first call on one node": (usual.P2P, waiting(number=1, size=1)),
    "in the first call between nodes": (usual.FIREWALL, m.torchrun_settings(0) + waiting(number=1, size=1)),
    "at a barrier after calls that finished": (usual.PREPARING, waiting([2], number=3, size=1)),
    "in an early call on a direct route": (usual.P2P, m.nccl_starts("gpu-a", "eth0", "198.51.100.1", size=8, route="P2P/IPC") + waiting(number=3)),
    "in the first step": (usual.OTHER_PATH, bar(0, 900, "Epoch 0: ") + waiting(number=7)),
    "as the weights are broadcast": (usual.PREPARING, waiting(number=300, op="BROADCAST")),
    "behind main_process_first": (usual.PREPARING, in_stack((f"{PACKAGES}/accelerate/state.py", "main_process_first"))),
    "in generate": (usual.GENERATION, STEPS + in_stack((f"{PACKAGES}/transformers/generation/utils.py", "generate"))),
    "in a save": (usual.SAVE_ON_ONE_RANK, STEPS + in_stack((f"{PACKAGES}/accelerate/accelerator.py", "save_state"))),
    "in gathers of two sizes": (usual.UNEQUAL_TENSORS, waiting([0], op="ALLGATHER", size=64) + waiting([1], op="ALLGATHER", size=96)),
    "in gathers of two modules' weights": (usual.SKIPPED_MODULE, waiting([0], op="_ALLGATHER_BASE") + waiting([1], op="_ALLGATHER_BASE", size=900_000)),
    "in NCCL and in Gloo": (usual.ONE_RANK_CALL, m.GLOO_TIMEOUT + "\n" + waiting([0], size=1)),
    "with other ranks' lines filtered out": (usual.OTHER_PATH, STEPS + waiting([0]) + ABORT),
    "with errors in the teardown": (usual.OTHER_PATH, STEPS + waiting([0]) + traceback("RuntimeError: CUDA error: unspecified launch failure", 1) + torchrun_fails(1, 1)),
    "after a caught error": (usual.OTHER_PATH, bar(899, 900) + traceback("KeyError: 'x'", 1).replace("<module>", "step") + waiting(size=1)),
    "behind a collector's prefix": (usual.OTHER_PATH, labelled("10:10:00.1 job-7 [stderr] ", waiting())),
    "with the line broken in two": (usual.WORKING_ALONE, waiting(size=1).replace("timeout: ", "timeout:\n  ")),
    "with only the watchdog's last words": (usual.OTHER_PATH, "[E ProcessGroupNCCL.cpp:483] To avoid data inconsistency, we are taking the entire process down.\n" + ABORT),
    "with only those and the abort": (usual.OTHER_PATH, "[E ProcessGroupNCCL.cpp:455] Some NCCL operations have failed or timed out.\nFatal Python error: Aborted\n"),
    "with only an old store's last line": (usual.OTHER_PATH, "RuntimeError: Socket Timeout\n"),
    "in a later group's creation": (usual.PREPARING, "RuntimeError: Timed out initializing process group in store based barrier on rank: 7, for key: store_based_barrier_key:9 (world_size=8, worker_count=4, timeout=0:30:00)\n"),
    "with a count that an aborted gather left": (usual.P2P, traceback("RuntimeError: DDP expects same model across all ranks, but Rank 1 has 291 params, while rank 0 has inconsistent 0 params.", 1)),
    "until Ctrl-C, at the build lock": (usual.BUILD_LOCK, traceback("KeyboardInterrupt", None, (f"{PACKAGES}/torch/utils/file_baton.py", "wait"))),
    "until the time limit, in the first step": (usual.OTHER_PATH, bar(0, 900) + m.cancelled("TIME LIMIT")),
    "as py-spy shows it": (usual.LOADER, SPIED.format("_try_get_data", "torch/utils/data/dataloader.py") + SPIED.format("barrier", "torch/distributed/distributed_c10d.py")),
}
# fmt: on


def listed(finding):
    return [line for line in finding.evidence if line[1:3] == ". "]


@pytest.mark.parametrize("name", FIRST_CAUSE)
def test_hang_leads_with_the_cause_that_is_usual_there(tmp_path, name):
    first, log = FIRST_CAUSE[name]
    cause = explain_text(tmp_path, log).findings[0]
    assert (cause.is_error, cause.certainty) == (True, Certainty.LIKELY)
    assert listed(cause)[0].startswith(f"1. {first.code}: {first.why}")
    assert first.fix in listed(cause)[0] + cause.fix
    assert all("Fix: " in line for line in listed(cause)[1:])


def test_excerpt_neither_blames_a_rank_that_it_lacks_nor_speaks_for_all(tmp_path):
    for ranks in ([0, 1, 2], [0, 1, 3]):
        cause = explain_text(tmp_path, waiting(ranks)).findings[0]
        assert not cause.ranks
        assert "every rank" not in cause.summary


def test_error_that_is_printed_after_a_timeout_is_no_proof(tmp_path):
    log = STEPS + waiting([0]) + traceback("ValueError: the loss is not finite", 1) + torchrun_fails(1, 1)
    assert explain_text(tmp_path, log).findings[0].certainty is Certainty.LIKELY


def test_lightning_that_waits_for_a_rank_that_never_started(tmp_path):
    assert verdict(explain_text(tmp_path, MEMBER.format(0, 1))) == ("node-missing", [])
    assert verdict(explain_text(tmp_path, MEMBER.format(0, 1) + MEMBER.format(1, 2))) is None
    assert verdict(explain_text(tmp_path, MEMBER.format(1, 2) + "LOCAL_RANK: 0 - CUDA_VISIBLE_DEVICES: [0]\n")) is None


@pytest.mark.parametrize(("done", "outcome"), [(0, "running"), (337, "running"), (900, "ok")])
def test_log_that_just_stops_draws_at_most_a_warning(tmp_path, done, outcome):
    report = explain_text(tmp_path, bar(done, 900))
    assert (report.outcome, verdict(report), len(report.findings)) == (outcome, None, int(outcome == "running"))


@pytest.mark.parametrize(("before", "count"), [("loading\n", 4), (STEPS, 0)])
def test_ctrl_c_before_any_step_lists_the_causes_of_a_hang(tmp_path, before, count):
    cause = explain_text(tmp_path, before + m.signalled(2)).findings[0]
    assert (cause.code.value, len(listed(cause))) == ("interrupted", count)


def test_node_that_waited_in_vain_at_the_exit_draws_a_warning(tmp_path):
    report = explain_text(tmp_path, STEPS + "ERROR:api:Error waiting on exit barrier. Elapsed: 300.1 seconds\n")
    assert (verdict(report), [finding.code.value for finding in report.findings]) == (None, ["rank-busy"])


def test_rank_that_raised_and_then_hung_in_its_shutdown_is_the_cause(tmp_path):
    abort = f"[rank1]:[E311 10:11:00.1 x.cpp:1] Process group watchdog thread terminated with exception: {waiting([1])[50:]}"
    log = traceback("KeyError: 'labels'", 1) + waiting([0, 1]) + abort + ABORT
    assert verdict(explain_text(tmp_path, log)) == ("rank-crashed", [1])
