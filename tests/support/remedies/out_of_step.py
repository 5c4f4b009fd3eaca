"""Ranks that make different collective calls, or wait too long for one another."""

from rankcall.diagnose.remedies import Remedy

from support.hangs.rig import TRANSFORMERS
from support.remedies.case import Case, edit, write

MISMATCH = "collective-mismatch"
BRANCHING = """
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.images, self.text = nn.Linear(32, 8), nn.Linear(8, 8)

        def forward(self, words, picture=None):
            if picture is not None:
                words = words + self.images(picture)
            return self.text(words)

    def loss(model, step):
        return model(BATCHES[step], None if (RANK, step) == (1, 2) else torch.randn(4, 32)).square().mean()
"""
UNEVEN = """
    def batches():
        for batch in BATCHES[RANK:]:
            yield batch
    train(batches=batches())
"""
AGREE = edit(
    "for batch in BATCHES[RANK:]:",
    "for batch in [*BATCHES[RANK:], None]:\n"
    "    dist.all_reduce(flag := torch.tensor(int(batch is not None)), op=dist.ReduceOp.MIN)\n"
    "    if flag == 0:\n"
    "        break",
)
# Under torchrun only a timeout ends a hang. It is shortened once both ranks have done their imports.
IMPATIENT = """
    import datetime, torch._dynamo
    dist.init_process_group("gloo")
    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group("gloo", "file://" + os.environ["STORE"], datetime.timedelta(seconds=5), 2, RANK)
"""
LONGER = edit("seconds=5", "seconds=300")

CASES = [
    Case(
        Remedy.UNUSED_PARAMETERS,
        BRANCHING
        + """
    model = DDP(Branching())
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    with training(model):
        for step in range(4):
            (logged := loss(model, step)).backward()
            dist.all_reduce(logged.detach())
            optimizer.step()
        """,
        {"`find_unused_parameters=True`": edit("DDP(Branching())", "DDP(Branching(), find_unused_parameters=True)")},
        "on one rank",
        MISMATCH,
        "`images.weight` and `images.bias`",
    ),
    Case(
        Remedy.UNUSED_PARAMETERS,
        BRANCHING + "    model = Branching()\n    train(DDP(model))",
        {"freeze the parameters": edit("train(DDP", "model.images.requires_grad_(False)\ntrain(DDP")},
        "on every rank",
        says="`images.weight`",
    ),
    Case(
        Remedy.UNUSED_PARAMETERS,
        """
        model = gpt()
        model.value_head = nn.Linear(8, 1)
        train_gpt(model, gradient_checkpointing=True)
        """,
        {"`ddp_find_unused_parameters=True`": edit("=True", "=True, ddp_find_unused_parameters=True")},
        "Trainer",
        imports=TRANSFORMERS,
    ),
    Case(
        Remedy.UNUSED_PARAMETERS,
        """
        import lightning

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.used, self.unused = nn.Linear(8, 1), nn.Linear(8, 1)

            def training_step(self, batch):
                return self.used(batch).square().mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.05)

        os.environ.update(TORCHELASTIC_RUN_ID="test", GROUP_RANK="0")  # Or Lightning would start ranks of its own.
        trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=1, barebones=True, strategy='ddp')
        with training(model := Model()):
            trainer.fit(model, torch.utils.data.DataLoader(BATCHES))
        """,
        {"`strategy='ddp_find_unused_parameters_true'`": edit("'ddp'", "'ddp_find_unused_parameters_true'")},
        "Lightning",
        imports=("lightning",),
    ),
    Case(
        Remedy.SKIPPED_MODULE,
        BRANCHING + "    model = Branching()\n    train(shard(model.images, model.text, model), loss, range(4))",
        {
            "give it a dummy input and add its output, times 0": edit(
                "return self.text(words)",
                "else:\n    words = words + 0 * self.images(torch.zeros(1, 32))\nreturn self.text(words)",
            )
        },
        code=MISMATCH,
        says="`images` on rank 0",
    ),
    Case(
        Remedy.GENERATION,
        """
        model = gpt()
        shard(*model.transformer.h, model)
        prompt = torch.ones(1, 2, dtype=torch.long)
        model.generate(prompt, max_new_tokens=2 + 2 * RANK, pad_token_id=0, synced_gpus=False)
        dist.barrier()
        train(model, lambda model, _: model(prompt, labels=prompt).loss)
        """,
        {"`synced_gpus=True`": edit("synced_gpus=False", "synced_gpus=True")},
        code=MISMATCH,
        says="running on rank 1",
        imports=TRANSFORMERS,
    ),
    Case(
        Remedy.EVALUATE_UNWRAPPED,
        """
        from accelerate import Accelerator
        accelerator = Accelerator(cpu=True)
        train(model := accelerator.prepare(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))))
        if RANK == 0:
            with torch.no_grad():
                model.eval()(BATCHES[0])
        dist.barrier()
        """,
        {
            "`model.module`": edit("model.eval()", "model.module.eval()"),
            "`accelerator.unwrap_model(model)`": edit("model.eval()", "accelerator.unwrap_model(model).eval()"),
        },
        code=MISMATCH,
        says="Rank 0 alone",
        imports=TRANSFORMERS,
    ),
    Case(
        Remedy.ONE_DTYPE,
        """
        count = torch.tensor([3] if RANK else [2.5])
        dist.all_reduce(count)
        train()
        """,
        {"`.float()`": edit("all_reduce(count)", "all_reduce(count.float())")},
        code=MISMATCH,
    ),
    Case(
        Remedy.EQUAL_STEPS,
        UNEVEN + "    dist.barrier()",
        {"all_reduce a flag with `op=ReduceOp.MIN`": AGREE},
        "then a barrier",
        MISMATCH,
        "not on rank 1",
    ),
    Case(
        Remedy.EQUAL_STEPS, UNEVEN, {"all_reduce a flag with `op=ReduceOp.MIN`": AGREE}, "then exit", "rank-left-early"
    ),
    Case(
        Remedy.SAVE_ON_EVERY_RANK,
        """
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
        train(model := shard(nn.Linear(8, 8)))
        if RANK == 0:
            torch.save(get_model_state_dict(model, options=StateDictOptions(full_state_dict=True)), "whole.pt")
        dist.barrier()
        """,
        {
            "Keep the `if` only around the writing": edit(
                "get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))",
                "state",
                "if RANK == 0:",
                "state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))\nif RANK == 0:",
            )
        },
        code=MISMATCH,
    ),
    Case(
        Remedy.PAD_BEFORE_GATHER,
        """
        predictions = torch.ones(3 + 2 * RANK)
        dist.all_gather([torch.empty_like(predictions) for _ in range(2)], predictions)
        train()
        """,
        {
            "`pad_across_processes`": edit(
                "dist.all_gather(",
                "import accelerate\n"
                "predictions = accelerate.Accelerator(cpu=True).pad_across_processes(predictions)\n"
                "dist.all_gather(",
            ),
            "`all_gather_object`": edit("all_gather(", "all_gather_object("),
        },
        code=MISMATCH,
        imports=TRANSFORMERS,
    ),
    # Only `rankcall explain` gives these, as candidates for a hang that a log cannot decide.
    Case(
        Remedy.CALL_ON_EVERY_RANK,
        IMPATIENT
        + """
    if RANK == 0:
        dist.all_gather([torch.zeros(1), torch.zeros(1)], torch.ones(1))
    dist.barrier()
    train()
        """,
        {"Move them out of any `if`": edit("if RANK == 0:\n    ", "")},
        joined=False,
        start="torchrun",
    ),
    Case(
        Remedy.SAME_PATH,
        IMPATIENT
        + """
    model = DDP(nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    BATCHES[2] /= RANK != 1
    with training(model):
        for batch in BATCHES:
            loss = model(batch).square().mean()
            if not loss.isfinite():
                continue
            loss.backward()
            optimizer.step()
    dist.barrier()
        """,
        {
            "all_reduce a flag": edit(
                "if not loss.isfinite():", "dist.all_reduce(flag := (~loss.isfinite()).int())\nif flag:"
            )
        },
        joined=False,
        start="torchrun",
    ),
    Case(
        Remedy.PREPARE_BEFOREHAND,
        IMPATIENT
        + """
    if RANK == 0 and not os.path.exists("tokenized"):
        for percent in range(0, 100, 10):
            print(f"Map: {percent:3}%|          | {percent}/100 [00:01<00:06, 14.00 examples/s]", flush=True)
            time.sleep(1.2)
    dist.barrier()
    train()
        """,
        {"preprocess the data before the job": write("tokenized"), "`init_process_group(timeout=...)`": LONGER},
        joined=False,
        start="torchrun",
    ),
    Case(
        Remedy.LONGER_TIMEOUT,
        IMPATIENT
        + """
    train()
    if RANK == 0:
        print("***** Running Evaluation *****", flush=True)
        for sample in range(24):
            time.sleep(0.5)
    dist.barrier()
        """,
        {
            "Share that work among the ranks": edit("if RANK == 0:", "if True:", "range(24)", "range(RANK, 24, 2)"),
            "`init_process_group(timeout=...)`": LONGER,
        },
        joined=False,
        start="torchrun",
    ),
]
