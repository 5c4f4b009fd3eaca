"""Runs on four ranks, in every arrangement of replication, sharding and tensor parallelism."""

import torch
from common import Net, Run, bare_torch, fresh, raises, run_checks
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

from rankcall import ParallelismConfig, PartialState, utils

RANK = PartialState().process_index
WEIGHTS, NORMS = bare_torch()
MESHES = {
    "replicas": {"dp_replicate_size": 4},
    "shards": {"dp_shard_size": 4},
    "tensors": {"tp_size": 4},
    "replicas of shards": {"dp_replicate_size": 2, "dp_shard_size": 2},
    "replicas of tensors": {"dp_replicate_size": 2, "tp_size": 2},
    "shards of tensors": {"dp_shard_size": 2, "tp_size": 2},
}


def split(model, accelerator):
    if accelerator.parallelism_config.tp_enabled:
        plan = {
            "blocks.0.inner": ColwiseParallel(output_layouts=Replicate()),
            "blocks.1.inner": RowwiseParallel(input_layouts=Replicate()),
        }
        parallelize_module(model, accelerator.torch_device_mesh["tp"], plan)


CONFIGS = {name: ParallelismConfig(**sizes) for name, sizes in MESHES.items()}  # Each builds its groups once.


def on(name, seed=RANK, **options):
    """The ranks start from different weights, and rank 0's must win."""
    return Run(Net(seed), before_prepare=split, parallelism_config=CONFIGS[name], **options)


def check_every_mesh_trains_as_one_process_does():
    for name in MESHES:
        run = on(name).epoch(save_at=2, folder=name)
        run.assert_weights(WEIGHTS)
        torch.testing.assert_close(run.norms, NORMS, rtol=1e-4, atol=0)
        weight = run.accelerator.unwrap_model(run.model).blocks[0].inner.weight
        rows = len(weight.to_local() if hasattr(weight, "to_local") else weight)
        assert rows == 16 // (MESHES[name].get("dp_shard_size", 1) * MESHES[name].get("tp_size", 1)), name


def check_a_checkpoint_resumes_on_its_own_mesh_and_on_another():
    names = list(MESHES)
    for saved, resumed in [*zip(names, names, strict=True), *zip(names, reversed(names), strict=True)]:
        run = on(resumed, seed=5)
        run.accelerator.load_state(saved)
        # The schedule counts batches, of which another mesh takes another number in a step.
        run.schedule.scheduler.last_epoch = 2 * run.accelerator.parallelism_config.data_parallel_size
        run.epoch(skip=2).assert_weights(WEIGHTS)


def check_accumulation_and_mixed_precision_work_beside_tensor_parallelism():
    for name in ("tensors", "replicas of tensors", "shards of tensors"):
        on(name, gradient_accumulation_steps=2).epoch().assert_weights(bare_torch(steps=2)[0])
        on(name, mixed_precision="bf16").epoch().assert_weights(WEIGHTS, tolerance=0.02)


def check_ranks_that_share_a_model_share_batches_and_metrics_count_each_sample_once():
    for name, config in CONFIGS.items():
        for dispatch in (False, True):
            options = utils.DataLoaderConfiguration(dispatch_batches=dispatch)
            accelerator = fresh(parallelism_config=config, dataloader_config=options)
            torch.manual_seed(RANK)
            own, rows, objects = [], [], []
            for batch in accelerator.prepare(DataLoader(range(23), 2, shuffle=True)):
                own.append(batch.tolist())
                rows += accelerator.gather_for_metrics(batch).tolist()
                objects += accelerator.gather_for_metrics(batch.tolist())
            assert sorted(rows) == list(range(23)) and objects == rows, (name, dispatch)
            everyones = utils.gather_object([own])
            same = [rank for rank, batches in enumerate(everyones) if batches == own]
            assert same == [rank for rank in range(4) if rank // config.tp_size == RANK // config.tp_size], name


def check_ranks_know_their_place():
    variables = {"parallelism_config_dp_shard_size": 2, "parallelism_config_tp_size": 2}
    with utils.patch_environment(accelerate_use_parallelism_config="true", **variables):
        accelerator = fresh()
    places = (accelerator.data_parallel_rank, accelerator.data_parallel_shard_rank, accelerator.tensor_parallel_rank)
    assert places == (0, RANK // 2, RANK % 2) and accelerator.torch_device_mesh["dp"].size() == 2
    utils.set_seed(10, device_specific=True)
    assert torch.initial_seed() == 10 + RANK // 2


def check_context_parallel_ranks_split_each_sequence_and_average_gradients():
    """torch's ring attention has no CPU kernel, so this model has no attention."""
    accelerator = fresh(parallelism_config=ParallelismConfig(dp_shard_size=2, cp_size=2))
    tokens = torch.randint(7, (4, 8), generator=torch.Generator().manual_seed(0))
    alone, model = Net(), Net()
    alone(tokens).square().mean().backward()
    model, loader = accelerator.prepare(model, DataLoader(tokens, 2))
    for batch in loader:
        with accelerator.maybe_context_parallel([batch], [1], {batch}):
            assert batch.shape == (2, 4)
            accelerator.backward(model(batch).square().mean())
    torch.testing.assert_close(model.embed.weight.grad.full_tensor(), alone.embed.weight.grad)


def check_a_mesh_that_does_not_fit_is_explained():
    with raises(ValueError, "needs 6 ranks (dp_shard_size 3 x tp_size 2), and this job has 4"):
        fresh(parallelism_config=ParallelismConfig(dp_shard_size=3, tp_size=2))
    with raises(ValueError, "no tensor-parallel weights", "parallelize_module"):
        fresh(parallelism_config=CONFIGS["tensors"]).prepare(nn.Linear(4, 4))
    with raises(utils.UnsupportedError, "Use bf16"):
        fresh(parallelism_config=CONFIGS["tensors"], mixed_precision="fp16")
    with raises(ValueError, "no ranks to shard over"):
        fresh(parallelism_config=CONFIGS["tensors"], fsdp_plugin=utils.FullyShardedDataParallelPlugin())


run_checks(globals())
