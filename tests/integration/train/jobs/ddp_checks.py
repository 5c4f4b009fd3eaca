"""Runs on two ranks."""

import logging
import os
import pickle
import resource
import signal
from pathlib import Path

import torch
from common import Net, Run, bare_torch, data, fresh, raises, run_checks, warns
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from rankcall import PartialState, utils
from rankcall.logging import get_logger
from rankcall.utils import CheckpointError, DataLoaderConfiguration, DistributedDataParallelKwargs

RANK = PartialState().process_index


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items())


def check_ranks_join_without_being_told_to_use_the_cpu():
    accelerator = fresh()
    assert (accelerator.num_processes, accelerator.use_distributed) == (2, True)
    Run(Net(seed=RANK)).epoch().assert_weights(bare_torch()[0])


def check_accumulation_exchanges_gradients_once_a_step():
    run, exchanges = Run(gradient_accumulation_steps=3), []

    def counting(state, bucket):
        exchanges.append(bucket.index())
        return (
            torch.distributed.all_reduce(bucket.buffer().div_(2), async_op=True)
            .get_future()
            .then(lambda f: f.value()[0])
        )

    run.model.register_comm_hook(None, counting)
    run.epoch().assert_weights(bare_torch(steps=3)[0])
    assert exchanges == [0, 0]


def check_ddp_options_and_gradient_compression_apply():
    handler = DistributedDataParallelKwargs(find_unused_parameters=True, comm_hook=utils.DDPCommunicationHookType.FP16)
    run = Run(kwargs_handlers=[handler])
    assert run.model.find_unused_parameters
    run.accelerator.backward(run.model(torch.tensor([RANK])).sum())
    gradient = run.model.module.blocks[0].inner.weight.grad
    assert gradient.any() and torch.equal(gradient, gradient.half().float())


def check_uneven_inputs_join():
    accelerator = fresh()
    model = Net()
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), 0.1), DataLoader(range(3))
    )
    steps = 0
    with accelerator.join_uneven_inputs([model], even_batches=False):
        for tokens in loader:
            accelerator.backward(model(tokens).sum())
            optimizer.step()
            steps += 1
    assert utils.gather_object([steps]) == [2, 1]
    assert len(loader) == 2
    first, second = accelerator.gather(model.module.embed.weight[None])
    assert torch.equal(first, second)


def check_ddp_compiles():
    Run(dynamo_backend="eager", gradient_accumulation_steps=2).epoch().assert_weights(bare_torch(steps=2)[0])


def check_different_models_are_named_on_every_rank():
    with raises(
        utils.ModelMismatchError, "`prepare` got different models", "rank 1: weight [3, 2]", "rank 0: weight [2, 2]"
    ):
        fresh().prepare(nn.Linear(2, 2 + RANK))
    with raises(utils.ModelMismatchError, "parameter 2", "rank 0: no such parameter"):
        fresh().prepare(nn.Linear(2, 2, bias=bool(RANK)))


def check_a_frozen_model_is_not_wrapped():
    model = Net().requires_grad_(False)
    assert fresh().prepare(model) is model


def check_debug_mode_names_each_ranks_call():
    accelerator = fresh()
    accelerator.state.debug = True
    with raises(
        utils.DistributedOperationException, "rank 0: gather of float32[1]", "rank 1: reduce(sum) of float32[1]"
    ):
        (accelerator.reduce if RANK else accelerator.gather)(torch.ones(1))
    assert accelerator.pad_across_processes(torch.ones(RANK + 1)).shape == (2,)
    accelerator.state.debug = False


def check_dispatched_batches_may_hold_text_and_differ_in_length():
    stream = Stream(lambda: ({"name": f"n{i}", "tokens": torch.ones(1 + i // 2)} for i in range(8)))
    batches = list(fresh().prepare(DataLoader(stream, 2)))
    assert [batch["name"] for batch in batches] == [[f"n{i}", f"n{i + 1}"] for i in (2 * RANK, 4 + 2 * RANK)]
    assert [batch["tokens"].shape[1] for batch in batches] == [1 + RANK, 3 + RANK]


def check_a_failed_read_on_rank_0_reaches_every_rank():
    with raises(RuntimeError if RANK else ZeroDivisionError, "division by zero"):
        list(fresh().prepare(DataLoader(Stream(lambda: (1 / i for i in range(9, -1, -1))))))


def check_tiny_and_empty_streams_are_dispatched():
    accelerator = fresh()
    one, none = accelerator.prepare(DataLoader(Stream(lambda: [7]), 4), DataLoader(Stream(list), 4))
    assert [(batch.tolist(), accelerator.gather_for_metrics(batch).tolist()) for batch in one] == [([7], [7])]
    assert list(none) == []


def check_ranks_with_different_seeds_still_share_one_shuffle():
    for seedable in (False, True):
        torch.manual_seed(RANK)
        accelerator = fresh(dataloader_config=DataLoaderConfiguration(use_seedable_sampler=seedable))
        loader = accelerator.prepare(DataLoader(range(21), 2, shuffle=True))
        assert sorted(torch.cat([accelerator.gather_for_metrics(batch) for batch in loader]).tolist()) == list(
            range(21)
        )


def check_sharding_twice_is_pointed_out():
    with warns("1/2 of the data"):
        fresh().prepare(DataLoader(data(), sampler=DistributedSampler(data())))


def check_every_kind_of_loader_resumes_in_mid_epoch():
    def noisy(rows):
        return torch.tensor(rows) + torch.rand(len(rows))

    def batches(source, options, resume):
        accelerator = fresh(dataloader_config=DataLoaderConfiguration(**options))
        utils.set_seed(99 if resume else 0, device_specific=True)
        loader, seen = accelerator.prepare(source()), []
        if resume:
            accelerator.load_state("loaders")
        stateful = options.get("use_stateful_dataloader")
        for epoch in range(resume, 3):
            for batch in accelerator.skip_first_batches(loader, 2) if resume == epoch == 1 and not stateful else loader:
                seen.append((batch + torch.rand(1)).tolist())
                if not resume and len(seen) == 8:
                    accelerator.save_state("loaders")
        return seen

    sources = [
        lambda: DataLoader(range(23), 2, shuffle=True, collate_fn=noisy),
        lambda: DataLoader(Stream(lambda: range(23)), 2, collate_fn=noisy),
    ]
    for source in sources:
        for dispatch in (False, True):
            for extra in ({}, {"use_seedable_sampler": True, "data_seed": 1}, {"use_stateful_dataloader": True}):
                options = {"dispatch_batches": dispatch, **extra}
                unbroken = batches(source, options, 0)
                assert len(unbroken) == 18
                resumed = batches(source, options, 1)
                assert all(utils.gather_object([resumed == unbroken[8:]])), (options, resumed, unbroken[8:])


def check_a_failed_write_on_one_rank_fails_all_and_keeps_the_checkpoint():
    run = Run().epoch(save_at=2, folder="kept")
    run.accelerator.register_save_state_pre_hook(lambda *_: run.accelerator.wait_for_everyone())  # No rank is late.
    run.accelerator.wait_for_everyone()
    before = {path: path.read_bytes() for path in Path("kept").iterdir()}
    run.accelerator.wait_for_everyone()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if RANK == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    with raises(CheckpointError, "untouched", "rank 1:"):
        run.accelerator.save_state("kept")
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    run.accelerator.wait_for_everyone()
    assert {path: path.read_bytes() for path in Path("kept").iterdir()} == before
    resumed = Run(Net(seed=5))
    resumed.accelerator.load_state("kept")
    resumed.epoch(skip=2).assert_weights(bare_torch()[0])


def check_save_writes_once_and_needs_no_other_rank():
    run = Run()
    run.accelerator.save({"rank": RANK}, "object.pt")
    if RANK == 0:
        run.accelerator.save_model(run.model, "alone")
    run.accelerator.wait_for_everyone()
    assert torch.load("object.pt") == {"rank": 0} and os.listdir("alone") == ["model.safetensors"]


def check_logging_is_on_rank_0_unless_asked():
    logger = get_logger("job", "INFO")
    logger.logger.addHandler(logging.FileHandler("shared.log"))
    logger.info("main")
    PartialState().wait_for_everyone()
    logger.info("turn %d", RANK, in_order=True)
    assert Path("shared.log").read_text().splitlines() == ["[RANK 0] main", "[RANK 0] turn 0", "[RANK 1] turn 1"]


def check_any_rank_can_give_a_tensor_to_all():
    assert utils.copy_tensor_to_devices(torch.eye(2) if RANK else None).tolist() == [[1, 0], [0, 1]]


def check_an_accelerator_can_be_pickled():
    accelerator = fresh()
    accelerator.prepare(DataLoader(range(8), 2))
    restored = pickle.loads(pickle.dumps(accelerator))
    assert restored.process_index == RANK and restored.gather(torch.tensor(RANK)).tolist() == [0, 1]


def check_accelerate_loaded_later_reduces_over_our_ranks():
    accelerator = fresh()
    import accelerate

    accelerator.prepare(Net())
    assert accelerate.PartialState._shared_state != {}, "Transformers' losses test for this before they reduce"
    assert accelerate.utils.reduce(torch.tensor(RANK + 1.0), "sum").item() == 3
    assert accelerate.state.AcceleratorState().process_index == RANK


run_checks(globals())
