"""Errors of FSDP and ZeRO."""

from rankcall.diagnose.remedies import Remedy

from support.hangs.rig import TRANSFORMERS
from support.remedies.case import Case, edit, ranks, shell, together

FSDP = """
    import functools
    from torch.distributed.fsdp import FullyShardedDataParallel
    FSDP = functools.partial(FullyShardedDataParallel, device_id=torch.device("cpu"))
"""
DEEPSPEED = """
    import deepspeed

    def engine(model, rate=0.01, **config):
        optimizer = torch.optim.Adam(model.parameters(), rate)
        config |= {"train_micro_batch_size_per_gpu": 4}
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def steps(engine, batches=BATCHES):
        for batch in batches:
            engine.backward(engine(batch).float().square().mean())
            engine.step()
"""
CONVERT = "python -m deepspeed.checkpoint.ds_to_universal --num_extract_workers 1 --num_merge_workers 1"

CASES = [
    Case(
        Remedy.GATHER_THE_WEIGHTS,
        FSDP
        + """
    model = FSDP(nn.Sequential(nn.Embedding(16, 8), nn.Linear(8, 8)), use_orig_params=True)
    tokens = torch.arange(4)
    train(model, batches=[tokens] * 3)
    with torch.no_grad():
        model.module[0](tokens)
        """,
        {
            "Call the wrapped model itself": edit("model.module[0](", "model("),
            "`summon_full_params`": edit(
                "no_grad():", "no_grad(), FullyShardedDataParallel.summon_full_params(model):"
            ),
        },
        "FSDP",
    ),
    Case(
        Remedy.GATHER_THE_WEIGHTS,
        DEEPSPEED
        + """
    ZERO_3 = {"stage": 3, "stage3_param_persistence_threshold": 0}  # Small weights are otherwise kept whole.
    model = engine(nn.Sequential(nn.Embedding(16, 8), nn.Linear(8, 8)), zero_optimization=ZERO_3)
    steps(model, [torch.arange(4)] * 2)
    with torch.no_grad():
        nn.functional.embedding(torch.arange(4), model.module[0].weight)
    train()
        """,
        {
            "`deepspeed.zero.GatheredParameters`": edit(
                "no_grad():", "no_grad(), deepspeed.zero.GatheredParameters(model.module[0].weight):"
            )
        },
        "ZeRO-3",
        imports=("deepspeed",),
    ),
    Case(
        Remedy.UNIFORM_UNIT,
        FSDP
        + """
    model = nn.Sequential(nn.Linear(8, 8).bfloat16().requires_grad_(False), nn.Linear(8, 32))
    train(FSDP(model))
        """,
        {"to one dtype before wrapping it": edit("FSDP(model)", "FSDP(model.float(), use_orig_params=True)")},
    ),
    Case(
        Remedy.LAYER_TO_WRAP,
        FSDP
        + """
    from accelerate import FullyShardedDataParallelPlugin as Plugin
    model, tokens = gpt(), torch.ones(1, 3, dtype=torch.long)
    plugin = Plugin(auto_wrap_policy="transformer_based_wrap", transformer_cls_names_to_wrap=["LlamaDecoderLayer"])
    plugin.set_auto_wrap_policy(model)
    train(FSDP(model, auto_wrap_policy=plugin.auto_wrap_policy), lambda model, _: model(tokens, labels=tokens).loss)
        """,
        {"the class of this model's own layers": edit("LlamaDecoderLayer", "GPT2Block")},
        imports=TRANSFORMERS,
    ),
    Case(
        Remedy.MIXED_DTENSOR,
        """
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        train(shard(model[1], model), lambda model, batch: model.forward(batch).mean())
        """,
        {"call it as `model(...)`": edit("model.forward(", "model(")},
    ),
    Case(
        Remedy.MIXED_DTENSOR,
        """
        train(model := shard(nn.Linear(8, 8)))
        drift = model.weight - torch.eye(8)
        """,
        {"`.full_tensor()`": edit("model.weight", "model.weight.full_tensor()")},
        "a weight",
    ),
    Case(
        Remedy.SAME_WORLD,
        DEEPSPEED
        + """
    model = engine(nn.Linear(8, 8), zero_optimization={"stage": 2})
    if os.path.exists("saved"):
        model.load_checkpoint("saved", "last")
    with training(model):
        steps(model)
    model.save_checkpoint("saved", "last")
        """,
        {
            "Resume on as many ranks": ranks(2),
            "`ds_to_universal.py`": together(
                shell(f"{CONVERT} --input_folder saved/last --output_folder saved/universal"),
                edit('load_checkpoint("saved", "last")', 'load_checkpoint("saved", "universal")'),
                edit("2})", '2}, checkpoint={"load_universal": True})'),
            ),
        },
        resumed_on=1,
        imports=("deepspeed",),
    ),
    Case(
        Remedy.LOSS_SCALE,
        DEEPSPEED
        + """
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch can compute in it on any CPU.
    precision = dict(fp16={"enabled": True, "initial_scale_power": 2, "hysteresis": 1})
    model = engine(nn.Linear(8, 8), zero_optimization={"stage": 2}, **precision)
    with training(model):
        steps(model, (BATCHES * 3000).repeat(4, 1, 1).to(model.module.weight.dtype))
        """,
        {
            "Train in bf16": edit(
                'fp16={"enabled": True, "initial_scale_power": 2, "hysteresis": 1}', 'bf16={"enabled": True}'
            )
        },
        imports=("deepspeed",),
    ),
]
