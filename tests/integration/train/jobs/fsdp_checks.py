"""Runs on two ranks. It leaves the checkpoint `sharded`, which jobs of other sizes then load."""

import os
from functools import partial

import torch
from common import Block, Net, Run, bare_torch, fresh, raises, run_checks, warns
from torch.distributed.fsdp import FSDPModule, ShardingStrategy
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy

from rankcall import PartialState, utils
from rankcall.utils import FullyShardedDataParallelPlugin as Plugin

RANK = PartialState().process_index
WEIGHTS, NORMS = bare_torch()


def sharded(model=None, extra=None, **settings):
    settings = {"fsdp_version": 2, "auto_wrap_policy": "transformer_based_wrap"} | settings
    return Run(model, fsdp_plugin=Plugin(**settings), **(extra or {}))


def units(run):
    return [name for name, module in run.model.named_modules() if isinstance(module, FSDPModule)]


def check_weights_are_sharded_and_train_as_in_one_process():
    run = sharded(Net(seed=RANK))
    assert run.accelerator.distributed_type == utils.DistributedType.FSDP
    assert units(run) == ["", "blocks.0", "blocks.1"]
    assert run.model.embed.weight.to_local().shape == (4 - RANK, 16)
    run.epoch().assert_weights(WEIGHTS)
    torch.testing.assert_close(run.norms, NORMS, rtol=1e-4, atol=0)


def check_the_launchers_fsdp1_variables_are_mapped():
    variables = {"accelerate_use_fsdp": "true", "fsdp_version": 1, "fsdp_sharding_strategy": "SHARD_GRAD_OP"}
    variables |= {
        "fsdp_auto_wrap_policy": "SIZE_BASED_WRAP",
        "fsdp_min_num_params": 200,
        "fsdp_forward_prefetch": "true",
    }
    with utils.patch_environment(**variables, fsdp_reshard_after_forward="true", fsdp_use_orig_params="true"):
        run = Run()
    assert run.accelerator.state.fsdp_plugin.sharding() == (False, "world")
    assert units(run) == ["", "blocks.0.inner", "blocks.1.inner"]
    run.epoch().assert_weights(WEIGHTS)


def check_every_sharding_strategy_gives_the_same_weights():
    for strategy, rows in ((ShardingStrategy.NO_SHARD, 16), ("HYBRID_SHARD", 8), ("1", 8)):
        run = sharded(fsdp_version=1, sharding_strategy=strategy)
        assert len(run.model.blocks[0].inner.weight.to_local()) == rows
        run.epoch().assert_weights(WEIGHTS)


def check_a_policy_function_is_followed_but_never_splits_tied_weights():
    run = sharded(auto_wrap_policy=partial(lambda_auto_wrap_policy, lambda_fn=lambda m: not isinstance(m, Block)))
    assert units(run) == ["", "blocks.0.inner", "blocks.1.inner"]
    run.epoch().assert_weights(WEIGHTS)


def check_a_misspelt_block_class_is_named():
    with raises(ValueError, "names Blok", "Block"):
        sharded(transformer_cls_names_to_wrap=["Blok"])


def check_activations_are_recomputed():
    model = Net()
    block = model.blocks[0]
    run = sharded(model, activation_checkpointing=True).epoch(save_at=2, folder="recomputed")
    run.assert_weights(WEIGHTS)
    assert block.calls == 12
    resumed = sharded(Net(seed=5), activation_checkpointing=True)
    resumed.accelerator.load_state("recomputed")
    resumed.epoch(skip=2).assert_weights(WEIGHTS)


def check_offloading_trains():
    sharded(cpu_offload=True).epoch().assert_weights(WEIGHTS)


def check_accumulation_and_an_optimizer_with_early_state():
    adagrad = partial(torch.optim.Adagrad, lr=0.1, initial_accumulator_value=0.1)
    run = sharded(extra={"optimizer": adagrad, "gradient_accumulation_steps": 2})
    run.epoch().assert_weights(bare_torch(adagrad, steps=2)[0])


def check_only_rank_0_needs_real_weights():
    with torch.device("meta" if RANK else "cpu"):
        model = Net()
    with utils.patch_environment(accelerate_use_fsdp="false", fsdp_cpu_ram_efficient_loading="false"):
        sharded(model, cpu_ram_efficient_loading=True).epoch().assert_weights(WEIGHTS)


def check_an_optimizer_prepared_later_gets_the_shards():
    accelerator, model = fresh(fsdp_plugin=Plugin()), Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    accelerator.prepare(model)
    held = accelerator.prepare(optimizer).param_groups[0]["params"]
    assert [id(p) for p in held] == [id(p) for p in model.parameters()]


def check_mixed_precision_keeps_fp32_shards():
    for name, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
        scale = utils.GradScalerKwargs(init_scale=64.0)
        run = sharded(extra={"mixed_precision": name, "kwargs_handlers": [scale]}).epoch()
        assert (run.outputs.dtype, run.model.embed.weight.dtype) == (dtype, torch.float32)
        run.assert_weights(WEIGHTS, tolerance=0.02)


def check_frozen_16_bit_weights_may_share_a_unit_with_trained_ones():
    model = Net().bfloat16()
    model.blocks[0].inner.weight.requires_grad_(False)
    run = sharded(model, {"mixed_precision": "bf16"}).epoch()
    layer = run.model.blocks[0].inner
    assert (layer.weight.dtype, layer.bias.dtype) == (torch.bfloat16, torch.float32)
    assert not torch.equal(layer.bias.full_tensor(), Net().bfloat16().blocks[0].inner.bias.float())


def check_compiled_blocks_train():
    plugin = utils.TorchDynamoPlugin("eager", use_regional_compilation=True)
    run = sharded(extra={"dynamo_plugin": plugin}).epoch()
    assert run.model.blocks[0]._compiled_call_impl is not None
    run.assert_weights(WEIGHTS)


def check_emulated_fp8_is_gathered_trained_and_saved():
    from torchao.float8 import Float8LinearConfig

    recipe = utils.AORecipeKwargs(Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=True))
    options = {"mixed_precision": "fp8", "kwargs_handlers": [recipe]}
    for kind in ("SHARDED_STATE_DICT", "FULL_STATE_DICT"):
        run = sharded(Net(seed=RANK), options, state_dict_type=kind).epoch(save_at=2, folder=kind)
        assert type(run.model.blocks[1].inner).__name__ == "Float8Linear"
        run.assert_weights(WEIGHTS, tolerance=0.03)
        resumed = sharded(Net(seed=5), options)
        resumed.accelerator.load_state(kind)
        resumed.epoch(skip=2).assert_weights(run.accelerator.get_state_dict(run.model), tolerance=0)


def check_an_overflow_in_one_shard_skips_the_step_on_every_rank():
    run = sharded(extra={"mixed_precision": "fp16", "kwargs_handlers": [utils.GradScalerKwargs(init_scale=1.0)]})
    run.accelerator.backward(run.model(torch.tensor([1], device=run.accelerator.device)).float().mean())
    if RANK:
        run.model.embed.weight.grad.to_local()[0, 0] = float("inf")
    run.optimizer.step()
    assert run.accelerator.optimizer_step_was_skipped


def check_sharded_and_whole_checkpoints_resume():
    for folder, kind, file in (
        ("sharded", "SHARDED_STATE_DICT", "optimizer_0"),
        ("whole", "FULL_STATE_DICT", "optimizer.bin"),
    ):
        unbroken = sharded(state_dict_type=kind).epoch(save_at=2, folder=folder)
        expected = unbroken.accelerator.get_state_dict(unbroken.model)
        assert file in os.listdir(folder)
        resumed = sharded(Net(seed=5), state_dict_type=kind)
        resumed.accelerator.load_state(folder)
        resumed.epoch(skip=2).assert_weights(expected, tolerance=0)


def check_saving_before_the_first_step_changes_nothing():
    run = sharded()
    run.accelerator.save_state("untrained")
    run.accelerator.load_state("untrained")
    run.epoch().assert_weights(WEIGHTS)


def check_weights_are_merged_and_saved_as_safetensors():
    sharded().assert_exports(WEIGHTS)


def check_save_pretrained_gathers_the_weights():
    class Pretrained(Net):
        def save_pretrained(self, folder, is_main_process=True):
            os.makedirs(folder)  # Fails if a second rank writes.
            torch.save(self.state_dict(), f"{folder}/weights.pt")

    run = sharded(Pretrained()).epoch()
    run.accelerator.unwrap_model(run.model).save_pretrained("pretrained")
    run.accelerator.wait_for_everyone()
    torch.testing.assert_close(torch.load("pretrained/weights.pt"), dict(WEIGHTS), atol=1e-5, rtol=0)
    assert hasattr(run.model.state_dict()["embed.weight"], "to_local")


def check_the_real_accelerate_sees_the_strategy_and_its_plugin():
    import accelerate

    accelerator = sharded().accelerator
    theirs = accelerate.state.AcceleratorState()
    assert theirs.distributed_type is accelerate.DistributedType.FSDP and theirs.is_fsdp2
    assert theirs.fsdp_plugin is accelerator.state.fsdp_plugin
    assert accelerate.utils.gather(torch.tensor([RANK])).tolist() == [0, 1]
    assert accelerate.Accelerator().is_fsdp2, "some libraries make an Accelerator of their own"


def check_what_fsdp_cannot_do_is_said():
    run = sharded()
    with raises(utils.UnsupportedError, "every step"), run.accelerator.join_uneven_inputs([run.model], False):
        pass
    with raises(ValueError, "mixed_precision_policy is 'bfloat16'", "bf16"):
        sharded(mixed_precision_policy="bfloat16")
    with warns("backward_prefetch has no effect"):
        Plugin(backward_prefetch="BACKWARD_POST")


run_checks(globals())
