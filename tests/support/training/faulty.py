"""Jobs that train wrongly and exit 0. A docstring names the public report after which its job is staged, if any."""

import os
import random
import tempfile

import torch
import torch.distributed as dist
from kit import Network, Records, Regression, dataset, loss_of, own_batches, sgd, shared_batches, train, update, wrapped
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset


def trainer_computes_the_loss_unwrapped():
    """huggingface/trl 7245"""
    from transformers import Trainer, TrainingArguments

    class Unwrapping(Trainer):
        def compute_loss(self, model, inputs, **_):
            return self.accelerator.unwrap_model(model)(**inputs)["loss"]  # blame

    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(folder, per_device_train_batch_size=4, use_cpu=True, report_to="none")
        Unwrapping(model=Regression(), args=settings, train_dataset=Records(200)).train()


def unwrapped_after_prepare():
    """kohya-ss/sd-scripts 924"""
    from accelerate import Accelerator

    accelerator, network = Accelerator(cpu=True), Network()
    model, optimizer, loader = accelerator.prepare(network, sgd(network), DataLoader(dataset(640), 4))
    model = model.module
    for (batch,) in loader:
        accelerator.backward(loss_of(model(batch)))  # blame
        optimizer.step()
        optimizer.zero_grad()


def adapter_patched_into_forward():
    """kohya-ss/sd-scripts 989: the adapter is wrapped, and the frozen model calls its layers directly."""
    base, adapter = Network().requires_grad_(False), DDP(Network(seed=1))
    own = base.head.forward
    base.head.forward = lambda hidden: own(hidden) + adapter.module.head(hidden)  # blame
    train(base, sgd(adapter), own_batches(80))


def loss_method_of_the_module():
    """OpenTSLM/OpenTSLM 49"""

    class WithLoss(Network):
        def compute_loss(self, batch):
            return loss_of(self.forward(batch))

    model = DDP(WithLoss())
    optimizer = sgd(model)
    for batch in own_batches(80):
        loss = model.module.compute_loss(batch)  # blame
        update(loss, optimizer)
        dist.all_reduce(loss.detach())


def moved_after_wrapping():
    """pytorch/pytorch 104336. Another dtype stands for the other device: both replace the gradient accumulators."""
    model, optimizer = wrapped()
    train(model, optimizer, own_batches(10))
    train(model.double().float(), optimizer, own_batches(120))


def checkpointed_model_is_called_unwrapped():
    """pytorch/pytorch 109191 has this model and symptom. The call that goes round DDP is our choice of cause."""
    from torch.utils.checkpoint import checkpoint

    class Checkpointed(Network):
        def forward(self, inputs):
            hidden = checkpoint(self.body, inputs, use_reentrant=False).relu()
            return inputs + checkpoint(self.head, hidden, use_reentrant=False)

    network = Checkpointed()
    optimizer = sgd(DDP(network))
    for batch in own_batches(80):
        update(loss_of(network(batch)), optimizer)  # blame


def bypassed_late():
    model, optimizer = wrapped()
    for step, batch in enumerate(own_batches(220), 1):
        update(loss_of((model if step < 120 else model.module)(batch)), optimizer)  # blame


def no_sync_never_ends():
    model, optimizer = wrapped()
    for batch in own_batches(80):
        with model.no_sync():
            update(loss_of(model(batch)), optimizer)  # blame


def last_batch_of_the_epoch_is_not_synced():
    import contextlib

    model, optimizer = wrapped()
    for _ in range(4):
        for index, batch in enumerate(own_batches(61), 1):
            with model.no_sync() if index % 2 else contextlib.nullcontext():
                loss_of(model(batch)).backward()  # blame
            if index % 2 == 0 or index == 61:
                optimizer.step()
                optimizer.zero_grad()


def first_micro_batch_is_synced():
    """modelscope/FunASR 3472"""
    import contextlib

    model, optimizer = wrapped()
    for index, batch in enumerate(own_batches(160)):
        with model.no_sync() if index % 2 else contextlib.nullcontext():
            loss_of(model(batch)).backward()  # blame
        if (index + 1) % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()


def sync_is_set_after_the_forward_pass():
    """karpathy/build-nanogpt 30"""
    model, optimizer = wrapped()
    for index, batch in enumerate(own_batches(240), 1):
        loss = loss_of(model(batch))  # blame
        model.require_backward_grad_sync = index % 3 == 0
        loss.backward()
        if index % 3 == 0:
            dist.all_reduce(loss.detach())
            optimizer.step()
            optimizer.zero_grad()


def one_of_two_wrappers_is_bypassed():
    """moojink/openvla-oft 160"""
    body, head = DDP(Network()), DDP(Network(seed=1))
    optimizer = sgd(body, head)
    for batch in own_batches(80):
        hidden = body(batch)
        update(loss_of(head.module.forward(hidden)), optimizer)  # blame


def head_outside_the_wrapper():
    body, head = DDP(Network()), nn.Linear(8, 1)
    train(nn.Sequential(body, head), sgd(body, head), own_batches(80))


def critic_is_not_wrapped():
    generator, critic = DDP(Network()), Network(seed=1)
    for_generator, for_critic = sgd(generator), sgd(critic)
    for batch in own_batches(80):
        update(loss_of(critic(batch)), for_critic)
        update(loss_of(critic(generator(batch))), for_generator)


def unfrozen_after_wrapping():
    network = Network()
    network.body.requires_grad_(False)
    model = DDP(network)  # blame
    optimizer = sgd(model)
    train(model, optimizer, own_batches(20))
    train(model.requires_grad_(True), optimizer, own_batches(120))


def layer_added_after_wrapping():
    model = DDP(nn.Sequential(Network()))  # blame
    model.module.append(nn.Linear(8, 1))
    train(model, sgd(model), own_batches(80))


def deepspeed_with_a_rate_for_each_rank():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    network = Network()
    optimizer = torch.optim.AdamW(network.parameters(), 0.01 * (1 + dist.get_rank()))
    engine = deepspeed.initialize(model=network, optimizer=optimizer, config={"train_micro_batch_size_per_gpu": 4})[0]
    for batch in own_batches(80):
        engine.backward(loss_of(engine(batch)))
        engine.step()


def never_wrapped():
    model = Network()
    optimizer = sgd(model)
    for batch in own_batches(80):
        update(loss_of(model(batch)), optimizer)
        dist.barrier()


def scheduler_on_the_main_rank():
    model, optimizer = wrapped()
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(2):
        train(model, optimizer, own_batches(90))
        if dist.get_rank() == 0:
            schedule.step()  # blame


def scheduler_follows_each_ranks_own_loss():
    """lucidrains/DALLE-pytorch 268, which used Horovod"""
    model, optimizer = wrapped()
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.9, patience=0)
    for batch in own_batches(120):
        loss = loss_of(model(batch))
        update(loss, optimizer)
        schedule.step(loss.item())  # blame


def weights_loaded_on_the_main_rank():
    model, optimizer = wrapped()
    if dist.get_rank() == 0:
        model.module.load_state_dict(Network(seed=1).state_dict())  # blame
    train(model, optimizer, own_batches(80))


def optimizer_loaded_on_the_main_rank():
    model, earlier = wrapped()
    train(model, earlier, own_batches(3))
    optimizer = sgd(model)
    if dist.get_rank() == 0:
        optimizer.load_state_dict(earlier.state_dict())  # blame
    train(model, optimizer, own_batches(80))


def gradients_clipped_on_the_main_rank():
    model, optimizer = wrapped()
    for batch in own_batches(80):
        loss_of(model(batch)).backward()
        if dist.get_rank() == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad()


def bit_flip():
    model, optimizer = wrapped()
    train(model, optimizer, own_batches(100))
    if dist.get_rank() == 2:
        model.module.head.weight.data.view(torch.int32)[3, 5] ^= 1 << 20
    train(model, optimizer, own_batches(90))


def fsdp2_replicas_with_their_own_seeds():
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (2, 1), mesh_dim_names=("replica", "shard"))
    model = fully_shard(Network(seed=dist.get_rank()), mesh=mesh)
    train(model, sgd(model), own_batches(80))


def lightning_unfreezes_a_layer():
    """Lightning-AI/pytorch-lightning 20340"""
    from lightning import pytorch as lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = Network()
            self.network.body.requires_grad_(False)

        def on_train_epoch_start(self):
            self.network.body.requires_grad_(self.current_epoch > 0)

        def training_step(self, batch):
            return loss_of(self.network(batch[0]))

        def configure_optimizers(self):
            return sgd(self)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=5, **quiet)
    trainer.fit(Model(), DataLoader(dataset(160), 4, shuffle=True))


def nan_in_one_batch():
    model, optimizer = wrapped()
    for step, batch in enumerate(own_batches(180), 1):
        loss = loss_of(model(batch * (torch.nan if (dist.get_rank(), step) == (1, 100) else 1)))
        update(loss, optimizer)
        dist.all_reduce(loss.detach())


def nan_in_one_batch_under_fsdp2():
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(Network(), mesh=dist.init_device_mesh("cpu", (2,)))
    scales = [torch.nan if (dist.get_rank(), step) == (1, 5) else 1 for step in range(1, 21)]
    train(model, sgd(model), map(torch.mul, own_batches(20), scales))


def nan_in_one_batch_under_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    network = Network()
    groups = [{"params": list(layer.parameters())} for layer in network.children()]
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 1, "reduce_bucket_size": 999}}
    config["bf16"] = {"enabled": True, "check_grad_overflow": False}  # Or DeepSpeed would skip that step.
    engine = deepspeed.initialize(model=network, optimizer=torch.optim.AdamW(groups), config=config)[0]
    for step, batch in enumerate(own_batches(20), 1):
        engine.backward(loss_of(engine(batch.bfloat16() * (torch.nan if (dist.get_rank(), step) == (1, 5) else 1))))
        engine.step()


def root_of_zero():
    """mpariente/pytorch_stoi 7"""
    model, optimizer = wrapped()
    for step, batch in enumerate(own_batches(20), 1):
        distance = model(batch).square() * (step != 12)
        update(distance.sum().sqrt(), optimizer)


def adam_on_fp16_weights():
    """NVIDIA/apex 240"""
    model = DDP(Network().half())
    train(model, torch.optim.Adam(model.parameters()), (batch.half() * 0 for batch in own_batches(20)))


def optimizer_normalises_a_zero_gradient():
    """microsoft/dion 24: a head that starts at zero leaves the layer below it without a gradient."""

    class Normalising(torch.optim.Optimizer):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight.data -= 0.01 * weight.grad / weight.grad.norm()

    network = Network()
    nn.init.zeros_(network.head.weight)
    train(DDP(network), Normalising(network.parameters(), {}), own_batches(20))


def scaler_skips_every_step():
    """deepinsight/insightface 2262"""
    model, optimizer = wrapped()
    scaler = torch.amp.GradScaler("cpu")
    for batch in own_batches(80):
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model(batch * 1e6))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def workers_each_read_the_stream():
    """huggingface/datasets 3423"""

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(dataset(200).tensors[0][dist.get_rank() :: 2])

    model, optimizer = wrapped()
    for batch in DataLoader(Stream(), 4, num_workers=2):  # blame
        update(loss_of(model(batch)), optimizer)


def workers_copy_one_generator():
    class Noise(Records):
        generator = random.Random(dist.get_rank())

        def __getitem__(self, index):
            return torch.tensor([self.generator.random() for _ in range(8)])

    model, optimizer = wrapped()
    for batch in DataLoader(Noise(80), 4, num_workers=2):  # blame
        update(loss_of(model(batch)), optimizer)


def ranks_each_read_the_stream():
    """mosaicml/streaming 324"""

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(dataset(200).tensors[0])

    model, optimizer = wrapped()
    for batch in DataLoader(Stream(), 4):  # blame
        update(loss_of(model(batch)), optimizer)


def sampler_knows_nothing_of_ranks():
    """openspeech-team/openspeech 149. Each rank has its own dropout, so the losses differ."""
    model = DDP(nn.Sequential(Network(), nn.Dropout()))
    optimizer = sgd(model)
    torch.manual_seed(dist.get_rank())
    bins = [list(range(start, start + 4)) for start in range(0, 200, 4)]
    for (batch,) in DataLoader(dataset(200), batch_sampler=bins):  # blame
        update(loss_of(model(batch)), optimizer)


def sampler_has_the_wrong_rank():
    """k2-fsa/icefall 1616. Here it is given the local rank, on nodes of two ranks."""
    data = dataset(300)
    loader = DataLoader(data, 4, sampler=DistributedSampler(data, rank=dist.get_rank() % 2))
    model, optimizer = wrapped()
    for (batch,) in loader:  # blame
        update(loss_of(model(batch)), optimizer)


def fsdp2_without_a_sampler():
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(Network(), mesh=dist.init_device_mesh("cpu", (2,)))
    train(model, sgd(model), shared_batches(20))


def deepspeed_without_a_sampler():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    network = Network()
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 2, "reduce_bucket_size": 999}}
    engine = deepspeed.initialize(model=network, optimizer=torch.optim.AdamW(network.parameters()), config=config)[0]
    for batch in shared_batches(20):
        engine.backward(loss_of(engine(batch)))
        engine.step()


def epoch_is_never_set():
    """pytorch/pytorch 31771"""
    model, optimizer = wrapped()
    data = dataset(160)
    loader = DataLoader(data, 4, sampler=DistributedSampler(data), num_workers=1, persistent_workers=True)
    for _ in range(3):
        for (batch,) in loader:  # blame
            update(loss_of(model(batch)), optimizer)


def endless_loader_never_sets_the_epoch():
    """rosinality/stylegan2-pytorch 319"""

    def endless(loader):
        while True:
            yield from loader  # blame

    data = dataset(160)
    batches = endless(DataLoader(data, 4, sampler=DistributedSampler(data)))
    train(*wrapped(), (next(batches)[0] for _ in range(60)))


def seeded_at_every_epoch():
    model, optimizer = wrapped()
    data = dataset(80)
    for _ in range(3):
        torch.manual_seed(dist.get_rank())
        for (batch,) in DataLoader(data, 4, shuffle=True):  # blame
            update(loss_of(model(batch)), optimizer)
