"""A short training in the job's own strategy and precision, compared with one process that sees all the data."""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import sys
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from .context import Context, Skipped

STEPS, RATE, BATCH, WIDTH = 4, 0.1, 8, 32
MAX_BATCHES = 4096  # With accumulation, and with the steps that fp16 skips while it finds its loss scale.
LOSS_SCALE = 1024.0
DTYPES = {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
SHARDING = {"ACCELERATE_USE_DEEPSPEED": "DeepSpeed", "ACCELERATE_USE_FSDP": "FSDP"}


def train(context: Context) -> str:
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower()
    strategy = next((name for key, name in SHARDING.items() if os.environ.get(key, "").lower() == "true"), "DDP")
    if precision not in DTYPES:
        raise Skipped(f"the test's model is too small for {precision}")
    if precision == "fp16" and context.device.type == "cpu":
        raise Skipped("fp16 needs a GPU")
    deepspeed = _deepspeed_file() if strategy == "DeepSpeed" else {}
    if "optimizer" in deepspeed or "scheduler" in deepspeed:
        raise Skipped("the DeepSpeed config brings its own optimizer or scheduler, which one process cannot repeat")
    probe = _batch(context.world)[0]
    if strategy == "DDP":
        got, clip = _with_ddp(context, DTYPES[precision], probe), 0.0
    else:
        got, clip = _with_accelerator(context, probe)
    before, after = _alone(context.world, probe, clip)
    error = float((got.float().cpu() - after).norm() / (after - before).norm())
    is_exact = precision == "no" and not any(deepspeed.get(name, {}).get("enabled") is True for name in DTYPES)
    if not error < (0.01 if is_exact else 0.1):
        raise ArithmeticError(f"what {strategy} learnt differs from what one process learns by {error:.1%}")
    return f"{STEPS} steps of {strategy} in {'fp32' if precision == 'no' else precision}, the same as one process"


def _deepspeed_file() -> dict[str, Any]:
    path = os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "")
    if not os.path.isfile(path):
        return {}
    with open(path, "rb") as file:
        return dict(json.load(file))


def _model() -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh(), torch.nn.Linear(WIDTH, 4))


def _batch(rank: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each rank's targets lie elsewhere, so a rank that learns from its own batch alone ends far from the rest."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randn(BATCH, WIDTH, generator=generator), 1 + torch.randn(1, 4, generator=generator).expand(BATCH, 4)


def _loss(model: Any, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.mse_loss(model(inputs).float(), targets)


def _descend(model: torch.nn.Module, scale: float = 1) -> None:
    with torch.no_grad():
        for parameter in model.parameters():
            assert parameter.grad is not None
            parameter.sub_(parameter.grad, alpha=RATE / scale)
    model.zero_grad()


def _alone(world: int, probe: torch.Tensor, clip: float) -> tuple[torch.Tensor, torch.Tensor]:
    model = _model()
    before = model(probe).detach()
    inputs, targets = (torch.cat(parts) for parts in zip(*map(_batch, range(world))))
    for _ in range(STEPS):
        torch.autograd.backward(_loss(model, inputs, targets))
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        _descend(model)
    return before, model(probe).detach()


def _with_ddp(context: Context, dtype: torch.dtype, probe: torch.Tensor) -> Any:
    model = _model().to(context.device)
    wrapped = DistributedDataParallel(model)
    inputs, targets = (part.to(context.device) for part in _batch(context.rank))
    for _ in range(STEPS):
        if dtype == torch.float32:
            loss = _loss(wrapped, inputs, targets)
        else:
            with torch.autocast(context.device.type, dtype):
                loss = _loss(wrapped, inputs, targets)
        torch.autograd.backward(loss * LOSS_SCALE)
        _descend(model, LOSS_SCALE)
    return model(probe.to(context.device)).detach()


def _with_accelerator(context: Context, probe: torch.Tensor) -> tuple[Any, float]:
    """The trained model's output, and the norm to which its gradients were clipped; 0 if they were not."""
    # These name parts of the user's own model, or would spend minutes compiling this one.
    os.environ.update(ACCELERATE_DYNAMO_BACKEND="NO", FSDP_AUTO_WRAP_POLICY="NO_WRAP")
    os.environ.update(FSDP_ACTIVATION_CHECKPOINTING="false", FSDP_CPU_RAM_EFFICIENT_LOADING="false")
    accelerator, model = _rankcall().Accelerator(), _model()
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(probe), batch_size=BATCH)  # Tells the size.
    model, optimizer, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters(), RATE), loader)
    kind = next(model.parameters()).dtype
    inputs, targets = (part.to(context.device) for part in _batch(context.rank))
    steps = 0
    for _ in range(MAX_BATCHES):
        with accelerator.accumulate(model):
            accelerator.backward(_loss(model, inputs.to(kind), targets))
            optimizer.step()
            optimizer.zero_grad()
        steps += accelerator.sync_gradients and not accelerator.optimizer_step_was_skipped
        if steps == STEPS:
            break
    # DeepSpeed clips by itself, and its default differs between releases, so its engine is asked.
    clip = float(model.gradient_clipping()) if hasattr(model, "gradient_clipping") else 0.0
    with torch.no_grad():
        return model(probe.to(context.device, kind)), clip


def _rankcall() -> Any:
    """The launcher's own package, without the other packages of its environment. Its Accelerator needs only torch."""
    if sys.version_info < (3, 10):
        raise Skipped("FSDP and DeepSpeed are tested through rankcall's Accelerator, which needs Python 3.10")
    if "rankcall" not in sys.modules:
        package = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
        spec = importlib.util.spec_from_file_location("rankcall", os.path.join(package, "__init__.py"))
        assert spec is not None and spec.loader is not None
        sys.modules["rankcall"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["rankcall"])
    return sys.modules["rankcall"]
