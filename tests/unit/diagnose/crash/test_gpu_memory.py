"""A rank that ran out of GPU memory gets the fix for what it was doing."""

import pytest

from rankcall.diagnose.crash.root_cause import root_cause
from rankcall.model.calls import Frame
from rankcall.model.failures import Raised
from rankcall.model.ranks import JobSnapshot, RankView

MESSAGE = (
    "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 80.00 GiB of which 1.00 GiB is "
    "free. Including non-PyTorch memory, this process has {own}.00 GiB memory in use. Of the allocated memory 40.00 "
    "GiB is allocated by PyTorch, and {unused}.00 GiB is reserved by PyTorch but unallocated."
)


@pytest.mark.parametrize(
    ("where", "own", "unused", "fix"),
    [
        ("model.py:forward", 79, 1, "Lower the batch size"),
        ("model.py:forward", 79, 30, "Much of the memory is reserved"),
        ("model.py:forward", 50, 1, "Other processes hold 36%"),
        ("torch/serialization.py:_load", 79, 1, "Load the checkpoint with `map_location"),
        ("torch/nn/modules/module.py:_apply", 79, 1, "The model itself does not fit"),
        ("torch/optim/adamw.py:_init_group", 79, 1, "The optimizer's state does not fit"),
        ("torch/autograd/graph.py:_engine_run_backward torch/optim/adamw.py:step", 79, 1, "Lower the batch size"),
        ("transformers/trainer_pt_utils.py:nested_concat", 79, 1, "Trainer keeps all"),
    ],
)
def test_fix_fits_the_allocation_that_failed(where, own, unused, fix):
    stack = [Frame(frame.split(":")[0], 1, frame.split(":")[1]) for frame in where.split()]
    raised = Raised("torch.OutOfMemoryError", MESSAGE.format(own=own, unused=unused), stack)
    assert root_cause(JobSnapshot(world=1, ranks=[RankView(rank=0, host="a", raised=raised)])).fix.startswith(fix)
