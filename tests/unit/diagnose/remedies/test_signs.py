"""Faults that look like another's. tests/integration/remedies draws each remedy on real ranks, and applies it."""

import pytest

from rankcall.diagnose import remedies
from rankcall.diagnose.remedies import Remedy
from rankcall.model.calls import Call, Frame, GroupView
from rankcall.model.failures import Raised
from rankcall.model.ranks import Helper, JobSnapshot, RankView

TORCH = "/venv/lib/python3.11/site-packages/torch"
BARRIER = [Frame(f"{TORCH}/distributed/distributed_c10d.py", 1, "barrier")]
BACKWARD = [Frame(f"{TORCH}/autograd/graph.py", 1, "_engine_run_backward")]
DDP_FORWARD = [Frame(f"{TORCH}/nn/parallel/distributed.py", 1, "_pre_forward")]
SAVE = [*BARRIER, Frame("/venv/lib/python3.11/site-packages/accelerate/accelerator.py", 1, "save_state")]


def side(ranks, inner, line, earlier=False, **call):
    stack = [*inner, Frame("/home/me/train.py", line, "main")]
    calls = [Call(op="broadcast", done=True, stack=stack)] if earlier else []
    groups = [GroupView(name="0", backend="gloo", calls=calls)]
    return [(RankView(rank=rank, host="a", groups=groups), Call(op="x", stack=stack, **call)) for rank in ranks]


@pytest.mark.parametrize(
    ("sides", "remedy"),
    [
        ([side([0], DDP_FORWARD, 30), side([1, 2], BARRIER, 31)], Remedy.EVALUATE_UNWRAPPED),
        ([side([0], DDP_FORWARD, 20, earlier=True), side([1, 2], BARRIER, 31)], Remedy.EQUAL_STEPS),
        ([side([1], DDP_FORWARD, 20), side([0, 2], BACKWARD, 21)], None),  # Rank 1 skipped a backward pass.
        ([side([0], SAVE, 25), side([1, 2], BACKWARD, 21)], Remedy.SAVE_ON_EVERY_RANK),
        ([side([2], SAVE, 40), side([0, 1], BACKWARD, 21)], Remedy.EQUAL_STEPS),
        ([side([2], BARRIER, 22, earlier=True), side([0, 1], BACKWARD, 21)], None),  # Still in the loop.
        ([side([0], BARRIER, 25), side([1, 2], BACKWARD, 21)], None),  # An `if` on the rank is likelier.
        ([side([0], BARRIER, 9, dtype="Float"), side([1], BARRIER, 9, dtype="Long")], Remedy.ONE_DTYPE),
        ([side([0], BARRIER, 9, dtype="Float"), side([1], BARRIER, 12, dtype="Long")], None),
        ([side([0], BARRIER, 9, dtype="Float", inputs=((2,),)), side([1], BARRIER, 9, dtype="Long")], None),
    ],
)
def test_mismatch_gets_a_remedy_only_on_its_own_signs(sides, remedy):
    advice = remedies.for_mismatch(sides)
    assert (advice and advice.remedy) is remedy


@pytest.mark.parametrize(
    ("text", "activity", "remedy"),
    [
        ("with self._lock:", "idle", Remedy.NO_FORK),
        ("with self._lock:", "working", None),
        ("with open(block_path) as file:", "idle", None),
    ],
)
def test_only_a_worker_that_rests_at_a_lock_suggests_the_fork(text, activity, remedy):
    stack = [
        Frame("/home/me/data.py", 5, "__getitem__", text),
        Frame(f"{TORCH}/utils/data/_utils/fetch.py", 1, "fetch"),
    ]
    worker = Helper(pid=7, name="pt_data_worker", activity=activity, stack=stack)
    advice = remedies.for_stall([RankView(rank=0, host="a", helpers=[worker])])
    assert (advice and advice.remedy) is remedy


MISSING = "FileNotFoundError: [Errno 2] No such file or directory: 'x'"
NO_LIBRARY = "ImportError: {}: cannot open shared object file: No such file or directory"
LOADS_A_BUILD = f"{TORCH}/utils/cpp_extension.py:_import_module_from_library"
WRONG_INPUT = "RuntimeError: Input type (torch.{}Tensor) and weight type (torch.{}Tensor) should be the same"


@pytest.mark.parametrize(
    ("error", "host", "innermost", "remedy"),
    [
        (MISSING, "a", "train.py:main", Remedy.MISSING_FILE),
        (MISSING, "b", "train.py:main", Remedy.FILE_ON_EVERY_NODE),
        (MISSING, "a", "/usr/lib/python3.11/subprocess.py:_execute_child", Remedy.MISSING_PROGRAM),
        ("ModuleNotFoundError: No module named 'peft'", "a", "train.py:main", Remedy.INSTALL),
        ("ModuleNotFoundError: No module named 'torch._six'", "a", "train.py:main", Remedy.MISSING_PART),
        ("ImportError: cannot import name 'AdamW' from 'transformers'", "a", "train.py:main", Remedy.MATCHING_VERSIONS),
        ("ImportError: cannot import name 'a' (most likely due to a circular import)", "a", "train.py:main", None),
        ("ImportError: flash_attn_2_cuda.so: undefined symbol: _ZN3c10", "a", "train.py:main", Remedy.REBUILD),
        ("RuntimeError: CUDA error: no kernel image is available", "a", "train.py:main", Remedy.BUILD_FOR_THIS_GPU),
        (MISSING, "a", "/venv/site-packages/triton/runtime/cache.py:put", Remedy.FILE_SYSTEM),
        (MISSING, "a", f"{TORCH}/multiprocessing/reductions.py:rebuild_storage_fd", Remedy.CHILD_DIED),
        (NO_LIBRARY.format("/cache/ops/ops.so"), "a", LOADS_A_BUILD, Remedy.COMPILER),
        (NO_LIBRARY.format("libcudart.so"), "a", LOADS_A_BUILD, Remedy.REBUILD),
        (NO_LIBRARY.format("/venv/ops.so"), "a", "train.py:main", Remedy.REBUILD),
        (f"{MISSING} -> 'y'", "a", "train.py:main", Remedy.ONE_WRITER),
        (WRONG_INPUT.format("cuda.Float", "Float"), "a", "train.py:main", Remedy.SAME_DEVICE),
        (WRONG_INPUT.format("cuda.Float", "cuda.Half"), "a", "train.py:main", Remedy.SAME_PRECISION),
        ("AttributeError: no attribute 'x'", "a", "/venv/site-packages/peft/model.py:f", Remedy.INSIDE_A_LIBRARY),
        ("AttributeError: no attribute 'x'", "a", f"{TORCH}/nn/modules/module.py:__getattr__", None),
        ("KeyError: 'labels'", "a", "train.py:main", None),
    ],
)
def test_error_gets_its_remedy(error, host, innermost, remedy):
    file, _, function = innermost.partition(":")
    failed = RankView(rank=1, host=host, raised=Raised(*error.split(": ", 1), [Frame(file, 1, function)]))
    advice = remedies.for_error([failed], JobSnapshot(world=2, ranks=[RankView(rank=0, host="a"), failed]))
    assert (advice and advice.remedy) is remedy


@pytest.mark.parametrize(
    ("innermost", "unguarded", "lacks_the_guard"),
    [
        ("/usr/lib/python3.11/multiprocessing/popen_forkserver.py:_launch", True, True),
        ("/usr/lib/python3.11/multiprocessing/popen_forkserver.py:_launch", False, False),
        ("train.py:main", True, False),
    ],
)
def test_broken_pipe_points_to_the_main_guard_only_as_a_child_starts(innermost, unguarded, lacks_the_guard):
    file, _, function = innermost.partition(":")
    raised = Raised("BrokenPipeError", "[Errno 32] Broken pipe", [Frame(file, 1, function)])
    failed = RankView(rank=0, host="a", raised=raised, unguarded=unguarded)
    advice = remedies.for_error([failed], JobSnapshot(world=1, ranks=[failed]))
    assert ((advice and advice.remedy) is Remedy.MAIN_GUARD) == lacks_the_guard


def test_sharded_module_is_named_by_the_size_of_its_gather():
    in_fsdp = [
        Frame(f"{TORCH}/distributed/fsdp/_fully_shard/_fsdp_param_group.py", 1, "unshard"),
        Frame(f"{TORCH}/nn/modules/module.py", 1, "_call_impl"),
        Frame("/home/me/train.py", 20, "forward"),
    ]
    sharded = [("layers.0", 72), ("layers.1", 72), ("vision", 263)]
    sides = [
        [(RankView(rank=rank, host="a", sharded=sharded), Call(op="all_gather", outputs=((2, size),), stack=in_fsdp))]
        for rank, size in enumerate([132, 36])
    ]
    [seen] = remedies.for_mismatch(sides).evidence
    assert "`vision` on rank 0 and `layers.1` or another of its size on rank 1" in seen
