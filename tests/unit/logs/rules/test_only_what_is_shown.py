"""Model-composed logs in which the answer must say no more, and no less, than the lines show."""

import pytest

from rankcall.diagnose import candidates as usual
from rankcall.diagnose.remedies import Remedy

from support import log_messages as m
from support.log_messages import STEPS, torchrun_fails, traceback, watchdog
from support.logs import explain_text, verdict

BARRIER = "key: store_based_barrier_key:1 (world_size={}, worker_count={}, timeout=0:30:00)\n"
OPEN_MPI = "MPI_ABORT was invoked on rank 3 in communicator MPI_COMM_WORLD\nwith errorcode {}.\n"
MPICH = "application called MPI_Abort(MPI_COMM_WORLD, {}) - process 3\n"


def cause(folder, log):
    return explain_text(folder, log).findings[0]


@pytest.mark.parametrize(
    ("line", "everyone"),
    [
        ("using world size: 16, data-parallel size: 4", False),
        ("  world_size ........ 16", False),
        ("WORLD_SIZE=16", False),
        ("world_size=4", True),
        ("max_world_size=16", True),
    ],
)
def test_failed_ranks_are_every_rank_only_if_the_world_is_no_larger(tmp_path, line, everyone):
    errors = "".join(traceback("KeyError: 'x'", rank) for rank in range(4))
    found = cause(tmp_path, f"{line}\n{errors}{torchrun_fails(0, 1)}")
    assert list(found.ranks) == [0, 1, 2, 3]
    assert any("every rank" in line for line in found.evidence) == everyone


def test_rank_with_a_stuck_watchdog_is_not_said_to_have_timed_out(tmp_path):
    stuck = "[rank5]:[E311 10:18:00.1 x.cpp:1] ProcessGroupNCCL's watchdog got stuck for 480 seconds\n"
    found = cause(tmp_path, watchdog(1, 900) + stuck)
    assert "rank 1 timed out in" in found.summary
    assert "The watchdog was stuck on rank 5, and named no collective." in found.evidence


@pytest.mark.parametrize(
    ("title", "at_start"), [("  3/50  2.1G  0.41", False), ("Pass A", False), ("Loading checkpoint shards", True)]
)
def test_finished_bar_shows_the_start_only_if_it_is_a_preparation(tmp_path, title, at_start):
    log = f"{title}: 100%|████| 40/40 [01:00<00:00,  1.00it/s]\n" + m.old_watchdog(1, 1).replace("SeqNum=1, ", "")
    assert ("at the job's start" in cause(tmp_path, log).summary) == at_start


def test_error_of_a_thread_is_fatal_once_the_main_thread_raises_it(tmp_path):
    frames = [("/usr/lib/python3.11/threading.py", "_bootstrap_inner"), ("/home/user/writer.py", "run")]
    raised_again = traceback("OSError: cannot write", 0, *frames)
    in_the_thread = raised_again.replace("<module>", "_bootstrap")
    assert verdict(explain_text(tmp_path, STEPS + in_the_thread)) is None
    assert verdict(explain_text(tmp_path, STEPS + in_the_thread + raised_again)) == ("rank-crashed", [0])


@pytest.mark.parametrize("repeats", [1, 6])
def test_barrier_that_counts_too_many_workers(tmp_path, repeats):
    line = "Waiting in store based barrier to initialize process group for rank: 1, " + BARRIER.format(2, 6)
    assert cause(tmp_path, line * repeats).summary == "6 processes joined a job of 2"


def test_ranks_that_never_joined_are_narrowed_down_when_a_line_is_lacking(tmp_path):
    error = "RuntimeError: Timed out initializing process group in store based barrier on rank: {}, for "
    found = cause(tmp_path, "".join(traceback(error.format(r) + BARRIER.format(64, 60), r) for r in range(1, 60)))
    assert found.summary.endswith("4 of ranks 0, 60-63 did not")
    assert not found.ranks


@pytest.mark.parametrize("message", [OPEN_MPI, MPICH])
def test_mpi_abort_is_a_failure_unless_its_code_is_0(tmp_path, message):
    report = explain_text(tmp_path, STEPS + "cannot open the shard\n" + message.format(1))
    assert verdict(report) == ("rank-crashed", [3])
    assert "cannot open the shard" in report.findings[0].summary
    assert verdict(explain_text(tmp_path, STEPS + m.DONE + message.format(0))) is None


@pytest.mark.parametrize(("op", "must_agree"), [("COALESCED", True), ("ALLTOALL_BASE", False), ("SEND", False)])
def test_different_sizes_count_where_the_call_needs_one_size(tmp_path, op, must_agree):
    lines = (
        watchdog(rank, 70, op, size).replace(f"Out={size}", f"Out={4 * size}") for rank, size in ((1, 50), (2, 90))
    )
    found = cause(tmp_path, "".join(lines))
    assert ("50 elements on rank 1 and 90 elements on rank 2" in found.summary) == must_agree
    assert found.fix.startswith(usual.UNEQUAL_TENSORS.fix) == must_agree


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        ("ImportError: libtorch_cuda.so: undefined symbol: ncclCommSplit", Remedy.OLD_NCCL),
        ("ImportError: libstdc++.so.6: version `GLIBCXX_3.4.32' not found", Remedy.OLD_CXX_LIBRARY),
        ("ImportError: ops.so: undefined symbol: _ZSt28__throw_bad_array_new_lengthv", Remedy.OLD_CXX_LIBRARY),
        ("ImportError: libc.so.6: version `GLIBC_2.32' not found", Remedy.REBUILD),
        ("RuntimeError: CUDA error: invalid configuration argument", Remedy.KERNEL_SIZE),
    ],
)
def test_error_gets_the_fix_of_its_own_kind(tmp_path, error, remedy):
    assert cause(tmp_path, traceback(error, 0)).fix == remedy.value
