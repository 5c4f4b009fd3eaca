import pytest

from rankcall.diagnose import fixes
from rankcall.diagnose.crash.root_cause import root_cause
from rankcall.model.calls import Frame
from rankcall.model.codes import Code
from rankcall.model.failures import Ending, Raised
from rankcall.model.finding import Certainty
from rankcall.model.ranks import JobSnapshot, RankView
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
