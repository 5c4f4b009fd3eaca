"""Jobs that train as their authors mean them to, and look like ones that do not. Each runs on two ranks."""

import contextlib
import copy
import os
import tempfile

import torch
import torch.distributed as dist
from kit import Network, Records, Regression, dataset, loss_of, own_batches, sgd, shared_batches, train, update, wrapped
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler


def plain_ddp():
    return train(*wrapped(), own_batches(130))


def accumulation_and_validation():
    model, optimizer = wrapped()
    data = dataset(96)
    sampler = DistributedSampler(data)
    for epoch in range(4):
        sampler.set_epoch(epoch)
        for step, (batch,) in enumerate(DataLoader(data, 4, sampler=sampler), 1):
            with model.no_sync() if step % 3 else contextlib.nullcontext():
                loss_of(model(batch)).backward()
            if step % 3 == 0:
                optimizer.step()
                optimizer.zero_grad()
        for (batch,) in DataLoader(data, 4, sampler=DistributedSampler(data)):
            with torch.no_grad():
                model(batch)
    return model


def local_sgd():
    model, optimizer = wrapped()
    for step, batch in enumerate(own_batches(100), 1):
        with model.no_sync():
            update(loss_of(model(batch)), optimizer)
        for weight in model.parameters() if step % 8 == 0 else ():
            dist.all_reduce(weight.data.div_(2))
    return model


def local_sgd_with_long_rounds():
    model = Network()
    optimizer = sgd(model)
    for step, batch in enumerate(own_batches(340), 1):
        update(loss_of(model(batch)), optimizer)
        for weight in model.parameters() if step % 150 == 0 else ():
            dist.all_reduce(weight.data.div_(2))
    return model


def local_sgd_averaged_once_at_the_end():
    model, optimizer = wrapped()
    with model.no_sync():
        train(model, optimizer, own_batches(90))
    for weight in model.parameters():
        dist.all_reduce(weight.data.div_(2))
    return model


def post_local_sgd():
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as hooks
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    model, optimizer = wrapped()
    state = hooks.PostLocalSGDState(None, dist.new_subgroups(1)[0], start_localSGD_iter=70)
    model.register_comm_hook(state, hooks.post_localSGD_hook)
    return train(model, PostLocalSGDOptimizer(optimizer, PeriodicModelAverager(100, 70)), own_batches(200))


def reptile():
    """Each task has an optimizer of its own, which trains the bare model. The ranks then average."""
    model = DDP(Network())
    for _ in range(6):
        train(model.module, sgd(model), own_batches(5))
        for weight in model.parameters():
            dist.all_reduce(weight.data.div_(2))
    return model


def gossip():
    model = Network()
    optimizer = sgd(model)
    for batch in own_batches(80):
        update(loss_of(model(batch)), optimizer)
        for weight in model.parameters():
            theirs = torch.empty_like(weight)
            sending = dist.isend(weight.data.clone(), 1 - dist.get_rank())
            dist.recv(theirs, 1 - dist.get_rank())
            sending.wait()
            weight.data.lerp_(theirs, 0.25)
    return model


def reduced_by_hand():
    model, optimizer = wrapped()
    for batch in own_batches(80):
        loss_of(model.module(batch)).backward()
        for weight in model.parameters():
            dist.all_reduce(weight.grad)
        optimizer.step()
        optimizer.zero_grad()
    return model


def zero_redundancy_optimizer():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DDP(Network())
    return train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW), own_batches(80))


def optimizer_sharded_by_hand():
    model = DDP(Network())
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(weights[dist.get_rank() :: 2])
    for batch in own_batches(80):
        update(loss_of(model(batch)), optimizer)
        model.zero_grad()
        for index, weight in enumerate(weights):
            dist.broadcast(weight.data, index % 2)
    return model


def optimizer_in_backward():
    model = Network()
    optimizers = {weight: torch.optim.SGD([weight], 0.05) for weight in model.parameters()}

    def step(weight):
        dist.all_reduce(weight.grad)
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(step)
    for batch in own_batches(20):
        loss_of(model(batch)).backward()
    return model


def uneven_inputs():
    model, optimizer = wrapped()
    for _ in range(3):
        with model.join():
            train(model, torch.optim.SGD(model.parameters(), 0.05), own_batches(20 + 5 * dist.get_rank()))
    return train(model, optimizer, own_batches(70))


def extra_steps_on_one_rank():
    """Rank 0 tries learning rates alone, and then puts everything back."""
    network = Network()
    optimizer = torch.optim.SGD(network.parameters(), 0.05)
    if dist.get_rank() == 0:
        saved = copy.deepcopy(network.state_dict())
        train(network, optimizer, shared_batches(7))
        network.load_state_dict(saved)
    return train(DDP(network), optimizer, own_batches(100))


def tensor_parallel():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan = {"body": ColwiseParallel(), "head": RowwiseParallel()}
    model = parallelize_module(Network(), dist.init_device_mesh("cpu", (2,)), plan)
    return train(model, sgd(model), shared_batches(70))


def tensor_parallel_by_hand():
    from torch.distributed.nn.functional import all_reduce

    model = Network(seed=dist.get_rank())
    return train(lambda batch: all_reduce(model(batch)), sgd(model), shared_batches(70)) and model


def pipeline_parallel():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    model = Network()
    stage = PipelineStage(model, dist.get_rank(), 2, torch.device("cpu"))
    schedule, optimizer = ScheduleGPipe(stage, 2, nn.functional.mse_loss), sgd(model)
    for batch in shared_batches(70):
        schedule.step(batch) if stage.is_first else schedule.step(target=batch)
        optimizer.step()
        optimizer.zero_grad()
    return model


def experts():
    """Each rank's expert starts as a copy of one dense layer, stays outside DDP, and is sent its tokens."""
    from torch.distributed.nn.functional import all_to_all_single

    router, expert = DDP(Network()), Network()
    optimizer = sgd(router, expert)
    for batch in own_batches(70):
        tokens = all_to_all_single(torch.empty(4, 8), router(batch))
        update(loss_of(all_to_all_single(torch.empty(4, 8), expert(tokens))), optimizer)
    return expert


def parameters_that_ddp_ignores():
    network = Network()
    DDP._set_params_and_buffers_to_ignore_for_model(network, ["head.weight", "head.bias"])
    return train(DDP(network), sgd(network), own_batches(70))


def head_of_each_ranks_own():
    body, head = DDP(Network()), Network(seed=1 + dist.get_rank())
    return train(nn.Sequential(body, head), sgd(body, head), own_batches(70))


def sweep():
    """The ranks train separate models, each on all the data."""
    model = Network()
    return train(model, torch.optim.SGD(model.parameters(), 0.01 * (1 + dist.get_rank())), shared_batches(70))


def gan():
    generator, critic = DDP(Network()), DDP(Network(seed=1))
    for_generator, for_critic = sgd(generator), sgd(critic)
    torch.manual_seed(dist.get_rank())
    for step, batch in enumerate(own_batches(90)):
        with torch.no_grad():
            fake = generator(torch.randn(4, 8))
        update(loss_of(critic(torch.cat([batch, -fake]))), for_critic)
        if step % 3 == 0:
            critic.requires_grad_(False)
            update(loss_of(critic.module(generator(torch.randn(4, 8)))), for_generator)
            critic.requires_grad_(True)
    return generator


def adversarial_training():
    """An optimizer for each batch tunes a perturbation that starts at zero on every rank."""
    model, optimizer = wrapped()
    for batch in own_batches(12):
        shift, gain = nn.Parameter(torch.zeros(4, 8)), nn.Parameter(torch.ones(8))
        attack = torch.optim.Adam([shift, gain], maximize=True)
        for _ in range(5):
            update(loss_of(model.module(batch * gain + shift)), attack)
        optimizer.zero_grad()
        update(loss_of(model((batch * gain + shift).detach())), optimizer)
    return model


def lora():
    import peft

    model = DDP(peft.get_peft_model(Network(), peft.LoraConfig(r=2, target_modules=["body", "head"])))
    return train(model, sgd(model), own_batches(70))


def ema_on_the_main_rank():
    """Rank 0 also swaps the average in to evaluate it."""
    model, optimizer = wrapped()
    average = torch.optim.swa_utils.AveragedModel(model.module)
    for step, batch in enumerate(own_batches(100), 1):
        update(loss_of(model(batch)), optimizer)
        if dist.get_rank() == 0:
            average.update_parameters(model.module)
        if dist.get_rank() == 0 and step % 10 == 0:
            saved = copy.deepcopy(model.module.state_dict())
            model.module.load_state_dict(average.module.state_dict())
            model.module.load_state_dict(saved)
    return model


def fp16():
    """The scale starts far too high, so the first twenty-odd steps are skipped."""
    model = DDP(Network())
    for fused in (False, True):
        optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=fused), torch.amp.GradScaler("cpu", 2.0**40)
        for batch in own_batches(70):
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(model(batch))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return model


def bad_batches_are_dropped():
    model, optimizer = wrapped()
    for step, batch in enumerate(own_batches(100)):
        loss_of(model(batch * (torch.nan if step % 9 == dist.get_rank() else 1))).backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite():
            optimizer.step()
        optimizer.zero_grad()
    return model


def parameter_with_infinity():
    network = Network()
    network.head.bias.data[0] = -torch.inf
    model, optimizer = DDP(network), sgd(network)
    return train(lambda batch: model(batch).softmax(-1), optimizer, own_batches(70)) and model


def each_rank_slices_the_batch():
    model, optimizer = wrapped()
    return train(model, optimizer, (batch[dist.get_rank() :: 2] for batch in shared_batches(30)))


def prompts_are_repeated():
    """As in GRPO: the ranks share prompts, each batch comes twice, and the loss is zero though its gradient is not."""
    model, optimizer = wrapped()
    torch.manual_seed(dist.get_rank())
    twice = [list(range(start, start + 4)) for start in range(0, 40, 4) for _ in range(2)]
    for (prompts,) in DataLoader(dataset(40), batch_sampler=twice, num_workers=2):
        score = loss_of(model(torch.stack([prompts, torch.randn(4, 8)], 1)))
        update(score - score.detach(), optimizer)
    return model


def epoch_is_repeated_from_a_checkpoint():
    model, optimizer = wrapped()
    data, saved = dataset(96), copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    loader = DataLoader(data, 4, sampler=DistributedSampler(data))
    for _ in range(2):
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
        train(model, optimizer, (batch for (batch,) in loader))
    return model


def warm_up_and_start_again():
    model, optimizer = wrapped()
    for count in (5, 30):
        batches = own_batches(30)
        train(model, optimizer, (next(batches) for _ in range(count)))
    return model


def epochs_in_a_fixed_order():
    model, optimizer = wrapped()
    data = dataset(96)
    loader = DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False))
    return train(model, optimizer, (batch for _ in range(3) for (batch,) in loader))


def persistent_workers():
    model, optimizer = wrapped()
    data = dataset(96)
    loader = DataLoader(data, 4, sampler=DistributedSampler(data), num_workers=2, persistent_workers=True)
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        train(model, optimizer, (batch for (batch,) in loader))
    return model


def compiled():
    """The model, the optimizer's step and then the whole training step are compiled, and none of them twice."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    model = DDP(Network())
    optimizer = torch.optim.AdamW(model.parameters(), torch.tensor(0.01))
    forward, step = torch.compile(model, backend=backend), torch.compile(optimizer.step, backend=backend)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)

    @torch.compile(backend=backend)
    def whole(batch):
        update(loss_of(model(batch)), optimizer)
        schedule.step()

    for turn, batch in enumerate(own_batches(70)):
        update(loss_of(forward(batch)), optimizer)
        loss_of(forward(batch)).backward()
        step()
        whole(batch)
        if turn == 2:
            warm = len(graphs)
    assert len(graphs) == warm > 0
    print("graphs:", [len(graph.graph.nodes) for graph in graphs])
    return model


def fsdp2():
    from torch.distributed.fsdp import fully_shard

    model = Network()
    for unit in (model.body, model):
        fully_shard(unit, mesh=dist.init_device_mesh("cpu", (2,)))
    return train(model, sgd(model), own_batches(70))


def fsdp2_with_replicas():
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(Network(), mesh=dist.init_device_mesh("cpu", (2, 1), mesh_dim_names=("replica", "shard")))
    return train(model, sgd(model), own_batches(70))


def accelerate():
    import accelerate

    import rankcall

    for library in (accelerate, rankcall):
        accelerator, network = library.Accelerator(cpu=True, gradient_accumulation_steps=2), Network()
        loader = DataLoader(dataset(200), 4, shuffle=True)
        model, optimizer, loader = accelerator.prepare(network, sgd(network), loader)
        for (batch,) in (batch for _ in range(6) for batch in loader):
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model(batch)))
                optimizer.step()
                optimizer.zero_grad()
    return model


def trainer():
    from transformers import Trainer, TrainingArguments

    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(folder, per_device_train_batch_size=4, use_cpu=True, report_to="none")
        trainer = Trainer(model=Regression(), args=settings, train_dataset=Records(200))
        trainer.train()
    return trainer.model


def lightning():
    from lightning import pytorch as lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = Network()

        def training_step(self, batch):
            return loss_of(self.network(batch[0]))

        validation_step = training_step

        def configure_optimizers(self):
            return sgd(self)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=6, accumulate_grad_batches=2, **quiet
    )
    trainer.fit(Model(), DataLoader(dataset(200), 4, shuffle=True), DataLoader(dataset(40), 4))
    return trainer.model


def deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    for stage in range(4):
        network = Network()
        groups = [{"params": list(layer.parameters())} for layer in network.children()]
        config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": stage, "reduce_bucket_size": 999}}
        engine = deepspeed.initialize(model=network, optimizer=torch.optim.AdamW(groups), config=config)[0]
        for batch in own_batches(70):
            engine.backward(loss_of(engine(batch)))
            engine.step()
    return network
