"""Errors of precision."""

import pytest

from rankcall.diagnose.remedies import Remedy

from support.hangs.rig import TRANSFORMERS
from support.remedies.case import Case, edit

SCALED = """
    model = DDP(nn.Linear(8, 8).to(torch.float16))
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.05), torch.amp.GradScaler("cpu", 4)
    with training(model):
        for batch in BATCHES:
            with torch.autocast("cpu", torch.float16):
                loss = model(batch).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
"""
CHECKED = """
    def loss(model, batch):
        if not (value := model(batch).square().mean()).isfinite():
            raise FloatingPointError(f"The loss is {value}")
        return value
"""

CASES = [
    Case(
        Remedy.SAME_PRECISION,
        "train(DDP(nn.Linear(8, 8).bfloat16()), lambda model, batch: model(batch).square().mean())",
        {
            "Cast the input": edit("model(batch)", "model(batch.bfloat16())"),
            "`torch.autocast`": edit("model(batch)", 'torch.autocast("cpu")(model)(batch)'),
        },
    ),
    Case(
        Remedy.SAME_PRECISION,
        "train(batches=torch.from_numpy(__import__('numpy').ones((4, 4, 8))))",
        {"Cast the input": edit("8))))", "8))).float())")},
        "float64 from NumPy",
    ),
    Case(
        Remedy.FP32_WEIGHTS,
        SCALED,
        {
            "in float32": edit(".to(torch.float16)", ""),
            "train in bf16": edit(
                ".to(torch.float16)", ".bfloat16()", '"cpu", torch.float16', '"cpu"', '"cpu", 4', "enabled=False"
            ),
        },
    ),
    Case(
        Remedy.NO_BF16,
        "train_gpt(gpt(), use_cpu=False, bf16=True)",
        {"fp32": edit("bf16=True", "bf16=False")},
        imports=TRANSFORMERS,
        marks=[pytest.mark.skipif("__import__('torch').cuda.is_available()", reason="needs a host without a GPU")],
    ),
    Case(
        Remedy.OTHER_DTYPE,
        """
        train(model := DDP(nn.Linear(8, 8).bfloat16()), batches=BATCHES.bfloat16())
        model.module.weight.detach().numpy()
        """,
        {"`.float()`": edit(".numpy()", ".float().numpy()")},
    ),
    Case(
        Remedy.NOT_FINITE,
        CHECKED + "    dtype = torch.float16\n"
        "    train(DDP(nn.Linear(8, 8).to(dtype)), loss, (BATCHES * 1000).to(dtype), rate=1e-7)",
        {"bf16": edit("float16", "bfloat16"), "fp32": edit("float16", "float32")},
        "fp16 overflows",
    ),
    Case(
        Remedy.NOT_FINITE,
        CHECKED + "    train(loss=loss, batches=BATCHES.repeat(8, 1, 1), rate=300)",
        {"lower the learning rate": edit("rate=300", "rate=0.03")},
        "diverges",
    ),
]
