"""The CUDA and NCCL paths, on two ranks that share a GPU. These skip without one."""

import os

import pytest
import torch

from integration.train.ranks import JOBS, run

pytestmark = pytest.mark.gpu

SCRIPT = """
import sys, torch
from common import Net, Run, bare_torch
from rankcall.utils import GradScalerKwargs
precision, options = sys.argv[1], {"kwargs_handlers": [GradScalerKwargs(init_scale=64.0)]}
tolerance = 1e-4 if precision == "no" else 0.05
run = Run(mixed_precision=precision, **options).epoch(save_at=2, folder="state")
accelerator = run.accelerator
assert accelerator.device == torch.device("cuda", accelerator.local_process_index) and "nccl" in accelerator.backend
run.assert_weights(bare_torch()[0], tolerance)
resumed = Run(Net(seed=5), mixed_precision=precision, **options)
resumed.accelerator.load_state("state")
resumed.epoch(skip=2).assert_weights(bare_torch()[0], tolerance)
accelerator.end_training()
"""
STRATEGIES = {
    "ddp": {},
    "fsdp": {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": 2, "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP"},
    "fsdp offloaded": {"ACCELERATE_USE_FSDP": "true", "FSDP_OFFLOAD_PARAMS": "true"},
    "zero3": {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": 3},
}


def on_two_ranks(folder, script, *arguments, **variables):
    path = os.pathsep.join(filter(None, [str(JOBS), os.environ.get("PYTHONPATH")]))
    env = {"ACCELERATE_USE_CPU": "false", "PYTHONPATH": path, "NCCL_IB_DISABLE": "1", **variables}
    run(folder, 2, "-c", script, *arguments, env=env, node_folders=[folder] * 2, timeout=150)


@pytest.mark.parametrize(
    ("name", "precision"), [*((name, kind) for name in STRATEGIES for kind in ("no", "bf16")), ("ddp", "fp16")]
)
def test_training_and_resuming_match_the_cpu(tmp_path, name, precision):
    on_two_ranks(tmp_path, SCRIPT, precision, **STRATEGIES[name])


def test_fp8_trains_and_the_gpus_random_state_resumes(tmp_path, monkeypatch):
    pytest.importorskip("torchao")
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs fp8 matrix units")
    from rankcall import Accelerator

    monkeypatch.delenv("ACCELERATE_USE_CPU")
    accelerator, model = (
        Accelerator(mixed_precision="fp8"),
        torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(3))),
    )
    model = accelerator.prepare(model)
    accelerator.save_state(tmp_path)
    inputs = torch.rand(32, 32, device=accelerator.device)
    accelerator.backward(model(inputs).sum())
    assert type(model[1]).__name__ == "Float8Linear" and model[1].weight.grad.abs().sum() > 0
    accelerator.load_state(tmp_path)
    assert torch.equal(torch.rand(32, 32, device=accelerator.device), inputs)


CONTEXT_PARALLEL = """
import copy, torch
from torch import nn
from rankcall import Accelerator, ParallelismConfig

class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(32, 96)

    def forward(self, x):
        parts = (part.contiguous() for part in self.project(x)[:, None].chunk(3, -1))
        return nn.functional.scaled_dot_product_attention(*parts, is_causal=True)

accelerator = Accelerator(parallelism_config=ParallelismConfig(cp_size=2))
torch.manual_seed(0)
alone, batch = Attention().to(accelerator.device), torch.randn(2, 256, 32, device=accelerator.device)
model = accelerator.prepare(copy.deepcopy(alone))
alone(batch).square().mean().backward()
with accelerator.maybe_context_parallel([batch], [1], {batch}):
    assert batch.shape[1] == 128
    accelerator.backward(model(batch).square().mean())
torch.testing.assert_close(model.project.weight.grad.full_tensor(), alone.project.weight.grad, atol=1e-5, rtol=1e-2)
accelerator.end_training()
"""
TENSOR_PARALLEL = """
from common import Net, Run, bare_torch
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from rankcall import ParallelismConfig

def split(model, accelerator):
    plan = {"blocks.0.inner": ColwiseParallel(output_layouts=Replicate())}
    parallelize_module(model, accelerator.torch_device_mesh["tp"], plan)

options = {"before_prepare": split, "parallelism_config": ParallelismConfig(tp_size=2)}
Run(**options).epoch(save_at=2, folder="state").assert_weights(bare_torch()[0], 1e-4)
resumed = Run(Net(seed=5), **options)
resumed.accelerator.load_state("state")
resumed.epoch(skip=2).assert_weights(bare_torch()[0], 1e-4)
resumed.accelerator.end_training()
"""


@pytest.mark.parametrize("script", [CONTEXT_PARALLEL, TENSOR_PARALLEL], ids=["context", "tensor"])
def test_a_mesh_trains_as_one_process_does(tmp_path, script):
    on_two_ranks(tmp_path, script)
