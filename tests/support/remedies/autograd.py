"""Errors of autograd, DDP and the compiler."""

import pytest

from rankcall.diagnose.remedies import Remedy

from support.hangs.rig import TRANSFORMERS
from support.remedies.case import Case, edit, on_torch, variables

CASES = [
    Case(
        Remedy.MARKED_TWICE,
        """
        from torch.utils.checkpoint import checkpoint

        class Twice(nn.Linear):
            def forward(self, batch):
                for _ in range(2):
                    batch = checkpoint(super().forward, batch, use_reentrant=True)
                return batch

        train(DDP(nn.Sequential(nn.Linear(8, 8), Twice(8, 8))))
        """,
        {"`use_reentrant=False`": edit("use_reentrant=True", "use_reentrant=False")},
    ),
    Case(
        Remedy.MARKED_TWICE,
        """
        checkpointing = dict(gradient_checkpointing=True, gradient_checkpointing_kwargs={"use_reentrant": True})
        train_gpt(gpt(), ddp_find_unused_parameters=True, **checkpointing)
        """,
        {'`gradient_checkpointing_kwargs={"use_reentrant": False}`': edit('t": True', 't": False')},
        "Trainer",
        imports=TRANSFORMERS,
    ),
    Case(
        Remedy.NOT_STATIC,
        """
        model = DDP(nn.Linear(8, 8), static_graph=True)

        def accumulated(model, batch):
            with model.no_sync():
                model(batch[:2]).mean().backward()
            return model(batch[2:]).mean()

        train(model, accumulated)
        """,
        {"Turn DDP's `static_graph` off": edit("static_graph=True", "static_graph=False")},
    ),
    Case(
        Remedy.NOT_STATIC,
        """
        class Dropping(nn.Sequential):
            def forward(self, step):
                return self[step % 2](BATCHES[step])

        train(DDP(Dropping(nn.Linear(8, 8), nn.Linear(8, 8)), static_graph=True), batches=range(4))
        """,
        {"`find_unused_parameters=True`": edit("static_graph=True", "find_unused_parameters=True")},
        "layers that take turns",
    ),
    Case(
        Remedy.THROUGH_MODULE,
        """
        model = DDP(nn.Linear(8, 8))
        train(model, batches=torch.randn(4, 4, model.in_features))
        """,
        {"`model.module`": edit("model.in_features", "model.module.in_features")},
    ),
    Case(
        Remedy.NO_GRADIENT,
        """
        model = nn.Linear(8, 8).requires_grad_(False)
        train(model)
        """,
        {"Unfreeze some parameters": edit("train(", "model.bias.requires_grad_()\ntrain(")},
    ),
    Case(
        Remedy.NO_GRADIENT,
        """
        import functools
        model = gpt()
        for name, weight in model.named_parameters():
            weight.requires_grad_("attn" in name)
        # `gradient_checkpointing_enable` now sees to the inputs itself. This is what older releases did.
        checkpoint = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=True)
        model._set_gradient_checkpointing(True, checkpoint)
        train_gpt(model, ddp_find_unused_parameters=False)
        """,
        {"`model.enable_input_require_grads()`": edit("train_gpt(", "model.enable_input_require_grads()\ntrain_gpt(")},
        "frozen embeddings",
        imports=TRANSFORMERS,
    ),
    Case(
        Remedy.CHANGED_IN_PLACE,
        "train(DDP(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.ReLU(inplace=True))))",
        {"Replace the in-place operation": edit("inplace=True", "")},
    ),
    Case(
        Remedy.CHANGED_IN_PLACE,
        """
        model = DDP(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), broadcast_buffers=True)
        train(model, lambda model, batch: (model(batch) - model(-batch)).square().mean())
        """,
        {"`broadcast_buffers=False`": edit("buffers=True", "buffers=False")},
        "two forward passes",
        before=[on_torch("2.9")],  # Later releases keep DDP's broadcast from counting as a change.
        start="rankcall",
    ),
    Case(
        Remedy.GRAPH_REUSED,
        """
        state = torch.zeros(4, 8)

        def loss(model, batch):
            global state
            state = model(batch, state)
            return state.square().mean()

        train(DDP(nn.RNNCell(8, 8)), loss)
        """,
        {"`.detach()`": edit("batch, state)", "batch, state.detach())")},
    ),
    Case(
        Remedy.INFERENCE_TENSOR,
        """
        with torch.inference_mode():
            cache = BATCHES.cos()
        train(batches=cache)
        """,
        {
            "`torch.no_grad()`": edit("inference_mode", "no_grad"),
            "clone the tensor": edit("batches=cache", "batches=cache.clone()"),
        },
    ),
    Case(
        Remedy.RECOMPUTED_DIFFERS,
        """
        from torch.utils.checkpoint import checkpoint

        class Caching(nn.Linear):
            def attend(self, batch, cache):
                cache.append(batch)
                return super().forward(torch.cat(cache if self.use_cache else [batch]))

            def forward(self, batch):
                return checkpoint(self.attend, batch, [], use_reentrant=False)

        model = Caching(8, 8)
        model.use_cache=True
        train(DDP(model))
        """,
        {"`use_cache=False`": edit("use_cache=True", "use_cache=False")},
    ),
    Case(
        Remedy.NO_COMPILE,
        """
        def rescale(batch):
            return batch / 2 if batch.sum() > 0 else batch

        loss = torch.compile(lambda model, batch: model(rescale(batch)).mean(), backend="eager", fullgraph=True)
        train(nn.Linear(8, 8), loss)
        """,
        {
            "TORCHDYNAMO_DISABLE=1": variables(TORCHDYNAMO_DISABLE="1"),
            "`torch.compiler.disable` and no `fullgraph`": edit(
                "def rescale", "@torch.compiler.disable\ndef rescale", ", fullgraph=True", ""
            ),
        },
        marks=[pytest.mark.slow],
    ),
    Case(
        Remedy.OFF_META,
        """
        with torch.device("meta"):
            model = nn.Linear(8, 8)
        model.to("cpu")
        train(DDP(model))
        """,
        {"`to_empty(device=...)`": edit('to("cpu")', 'to_empty(device="cpu").reset_parameters()')},
    ),
    Case(
        Remedy.CONTIGUOUS,
        "train(loss=lambda model, batch: model(batch).T.view(-1).square().mean())",
        {"`.contiguous()`": edit(".T.", ".T.contiguous().")},
    ),
]
