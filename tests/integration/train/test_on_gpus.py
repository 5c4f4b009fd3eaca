"""The CUDA and NCCL paths, on up to two GPUs. These skip without one."""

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


@pytest.mark.parametrize(
    ("name", "precision"), [*((name, kind) for name in STRATEGIES for kind in ("no", "bf16")), ("ddp", "fp16")]
)
def test_training_and_resuming_match_the_cpu(tmp_path, name, precision):
    env = {"ACCELERATE_USE_CPU": "false", "PYTHONPATH": JOBS, **STRATEGIES[name]}
    run(tmp_path, min(2, torch.cuda.device_count()), "-c", SCRIPT, precision, env=env)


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
