import msgspec
import pytest

from rankcall.diagnose import fixes
from rankcall.diagnose.crash.root_cause import awaits_status, root_cause
from rankcall.model.calls import Frame, GroupView
from rankcall.model.codes import Code
from rankcall.model.failures import Ending, Raised
from rankcall.model.finding import Certainty
from rankcall.model.ranks import Abort, JobSnapshot, RankView
from rankcall.report.terminal import render

SCRIPT = Frame("/home/me/train.py", 88, "main", "loss.backward()")
TORCH = Frame("/venv/lib/python3.11/site-packages/torch/distributed/distributed_c10d.py", 3000, "all_reduce")
RESET = Raised("RuntimeError", "[gloo/transport/tcp/pair.cc:537] Connection closed by peer", [TORCH, SCRIPT])


def failed(rank, raised=None, ending=None):
    return RankView(rank=rank, host=f"gpu-{rank // 8}", raised=raised, ending=ending or Ending(1))


def cause_of(*views, order=()):
    return root_cause(JobSnapshot(world=len(views), ranks=views), order)


def test_bystanders_are_counted_and_never_blamed():
    cause = cause_of(
        failed(0, RESET), failed(1, RESET), failed(2, Raised("KeyError", "'x'", [SCRIPT])), order=[0, 1, 2]
    )
    assert (cause.code, cause.ranks, cause.nodes) == (Code.RANK_CRASHED, [2], ["gpu-0"])
    assert "2 ranks then failed as a result (ranks 0-1)." in cause.evidence


def test_lost_download_is_the_ranks_own_failure():
    download = Raised("ConnectionResetError", "[Errno 104] Connection reset by peer", [SCRIPT])
    assert cause_of(failed(0, RESET), failed(1, download)).ranks == [1]


@pytest.mark.spares("rank-killed")
def test_our_own_signal_is_a_consequence():
    cause = cause_of(failed(0, ending=Ending(signal="SIGTERM", ours=True)), failed(1, ending=Ending(2)))
    assert (cause.code, cause.ranks) == (Code.RANK_CRASHED, [1])


def test_of_two_unlike_failures_the_first_heard_is_the_cause():
    cause = cause_of(
        failed(0, Raised("OSError", "", [SCRIPT])), failed(1, ending=Ending(signal="SIGSEGV")), order=[1, 0]
    )
    assert cause.ranks == [1]
    assert "Failed later, in another way: rank 0." in cause.evidence


@pytest.mark.fires("cause-unknown")
def test_bystanders_alone_accuse_nobody():
    cause = cause_of(failed(0, RESET), failed(1, RESET))
    assert (cause.code, cause.certainty, cause.ranks) == (Code.CAUSE_UNKNOWN, Certainty.LIKELY, ())


@pytest.mark.parametrize(
    ("kind", "function", "code"),
    [
        pytest.param(
            "_pickle.UnpicklingError",
            "_tensor_to_object",
            Code.DATA_CORRUPTED,
            marks=pytest.mark.fires("data-corrupted"),
        ),
        pytest.param("_pickle.UnpicklingError", "load", Code.RANK_CRASHED, marks=pytest.mark.spares("data-corrupted")),
        ("ModuleNotFoundError", "_tensor_to_object", Code.RANK_CRASHED),
    ],
)
def test_only_garbage_out_of_a_collective_suggests_corruption(kind, function, code):
    assert cause_of(failed(0, Raised(kind, "", [Frame(TORCH.file, 1, function), SCRIPT]))).code is code


def test_lone_rank_that_vanished_under_another_launcher_is_a_suspect_and_two_are_not():
    gone = [RankView(rank=rank, host="gpu-0", pid=100 + rank, ending=Ending()) for rank in (1, 2)]
    cause = cause_of(failed(0, RESET), gone[0])
    assert (cause.code, cause.certainty, cause.ranks) == (Code.RANK_KILLED, Certainty.LIKELY, [1])
    assert cause_of(failed(0, RESET), *gone).code is Code.CAUSE_UNKNOWN
    refused = Raised("RuntimeError", "Gloo connectFullMesh failed: Connection refused")
    assert cause_of(failed(0, refused), gone[0]).code is Code.CAUSE_UNKNOWN


def test_models_that_prepare_refuses_accuse_no_rank_of_crashing():
    message = "`prepare` got different models:\n  rank 0: [4] float32\n  rank 1: [4] bfloat16\nBuild the same model."
    refusal = Raised("rankcall.train.errors.ModelMismatchError", message, [SCRIPT])
    cause = cause_of(failed(0, refusal), failed(1, refusal))
    assert (cause.code, cause.ranks, cause.fix) == (Code.MODEL_MISMATCH, (), fixes.SAME_MODEL)
    assert "  rank 1: [4] bfloat16" in cause.evidence


def test_absurd_length_from_an_object_gather_is_not_a_lack_of_memory():
    stack = [Frame(TORCH.file, 1, "all_gather_object"), SCRIPT]
    for size, code in [("more than 1EB memory", Code.DATA_CORRUPTED), ("2.00 GiB", Code.GPU_OUT_OF_MEMORY)]:
        raised = Raised("torch.OutOfMemoryError", f"CUDA out of memory. Tried to allocate {size}.", stack)
        assert cause_of(failed(0, raised)).code is code


def test_finding_on_sixteen_thousand_ranks_fits_a_screen():
    crash = Raised("KeyError", "'x'", [SCRIPT])
    text = render(cause_of(*(failed(rank, crash if rank % 2 else RESET) for rank in range(16_384))))
    assert len(text.splitlines()) <= 24
    assert max(map(len, text.splitlines())) <= 200


@pytest.mark.parametrize(
    ("raised", "bystander"),
    [
        (Raised("TimeoutError", "Read timeout fetching s3://bucket/nccl-logs/3.tar", [SCRIPT]), False),
        (Raised("OSError", "Connection refused by gloo-metrics:8080", [SCRIPT]), False),
        (Raised("RuntimeError", "Socket Timeout", [TORCH, SCRIPT]), True),
        (Raised("RuntimeError", RESET.message, [SCRIPT]), True),  # As from the script's own `work.wait()`.
        (Raised("torch.distributed.DistBackendError", "Operation timed out after 600000 ms", [SCRIPT]), True),
    ],
)
def test_error_is_a_bystanders_because_of_where_it_was_raised(raised, bystander):
    assert cause_of(failed(0, raised)).ranks == (() if bystander else [0])


def aborted(rank, **abort):
    ending = Ending(signal="SIGABRT")
    return RankView(rank=rank, host="gpu-0", ending=ending, abort=Abort("nccl", "pt_nccl_watchdg", **abort))


def test_reason_of_the_watchdogs_abort_tells_the_faulty_rank_from_the_others():
    lost = aborted(0, reason="NCCL error: remote process exited or there was a network error")
    ecc = aborted(2, reason="CUDA error: uncorrectable ECC error encountered")
    cause = cause_of(lost, aborted(1, timeout=600), ecc, order=[0, 1, 2])
    assert (cause.code, cause.ranks) == (Code.GPU_FAULT, [2])
    assert ecc.abort.reason in cause.evidence


def test_device_side_assert_is_named_and_its_line_is_not_trusted():
    message = "NCCL error in: x.cpp, unhandled cuda error\nLast error:\nCuda failure 'device-side assert triggered'"
    cause = cause_of(failed(0, Raised("torch.distributed.DistBackendError", message, [TORCH, SCRIPT])))
    assert "device-side assert" in cause.summary and "CUDA_LAUNCH_BLOCKING=1" in cause.fix
    assert [place.role for place in cause.locations] == ["reported at"]


@pytest.mark.parametrize("error", ["RuntimeError: It failed. ", "torch.OutOfMemoryError: CUDA out of memory. "])
def test_advice_at_the_end_of_a_long_message_is_shown(error):
    kind, _, start = error.partition(": ")
    cause = cause_of(failed(0, Raised(kind, f"{start}{'Many words. ' * 80}Try setting THIS_VARIABLE.", [SCRIPT])))
    assert "Try setting THIS_VARIABLE." in render(cause)


@pytest.mark.parametrize(
    ("ranks", "shared"),
    [
        (range(24), "every rank, so"),
        (range(8, 24), "every node but the first, gpu-0"),
        (range(8, 12), "all on gpu-1"),
        (range(1, 24), "every rank but rank 0"),
        ([3, 20], None),
    ],
)
def test_fault_on_many_ranks_names_them_all_and_what_they_share(ranks, shared):
    def view(rank):
        raised = Raised("torch.OutOfMemoryError", "CUDA out of memory.", [Frame(SCRIPT.file, rank % 3)])
        return failed(rank, raised) if rank in ranks else RankView(rank=rank, host=f"gpu-{rank // 8}")

    cause = cause_of(*map(view, range(24)))
    assert cause.ranks == list(ranks)
    assert [shared in line for line in cause.evidence[1:]] == ([True] if shared else [])


def unwinding(rank, raised, closed):
    group = GroupView(name="0", backend="gloo", issued=2, closed=closed)
    return RankView(rank=rank, host="gpu-0", handling=raised, groups=[group], activity="idle")


def test_exception_on_its_way_out_is_the_cause_once_its_rank_has_left_the_group():
    crash = Raised("KeyError", "'x'", [SCRIPT])
    cause = cause_of(failed(0, RESET), unwinding(1, crash, closed=True))
    assert (cause.code, cause.certainty, cause.ranks) == (Code.RANK_CRASHED, Certainty.PROVEN, [1])
    assert cause.locations[0].line == SCRIPT.line
    assert cause_of(failed(0, RESET), unwinding(1, crash, closed=False)).code is Code.CAUSE_UNKNOWN
    assert cause_of(failed(0, RESET), unwinding(1, RESET, closed=True)).code is not Code.RANK_CRASHED


def test_gloos_own_error_names_the_interface_of_a_live_job_too():
    refused = Raised("RuntimeError", "Gloo connectFullMesh failed with [tcp/pair.cc:144] remote=[127.0.1.1]:4121")
    assert cause_of(RankView(rank=0, host="gpu-0"), failed(8, refused)).code is Code.WRONG_INTERFACE
    assert cause_of(RankView(rank=0, host="gpu-0"), failed(1, refused)).code is Code.CAUSE_UNKNOWN


def test_guess_about_the_network_waits_for_the_other_ranks_statuses():
    refused = Raised("RuntimeError", "Gloo connectFullMesh failed with [tcp/pair.cc:144] remote=[198.51.100.7]:4121")
    snapshot = JobSnapshot(world=2, ranks=[RankView(rank=0, host="gpu-0"), failed(8, refused)])
    assert root_cause(snapshot).code is Code.DATA_PATH_BLOCKED and awaits_status(root_cause(snapshot), snapshot)


def test_stored_ending_of_format_1_keeps_its_sentences():
    stored = b'{"signal":"SIGKILL","clues":["/dev/shm has room: 7 GiB of 8 GiB free."]}'
    assert msgspec.json.encode(msgspec.json.decode(stored, type=Ending)) == stored
