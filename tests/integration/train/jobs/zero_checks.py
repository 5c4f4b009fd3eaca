"""Runs on two ranks."""

import torch
from common import Net, Run, bare_torch, data, fresh, raises, run_checks, warns
from torch.utils.data import DataLoader

from rankcall import PartialState, utils
from rankcall.utils import DeepSpeedPlugin, DummyOptim, DummyScheduler

RANK = PartialState().process_index
WEIGHTS, NORMS = bare_torch()


def zero(stage, model=None, extra=None, **settings):
    return Run(model, deepspeed_plugin=DeepSpeedPlugin(zero_stage=stage, **settings), **(extra or {}))


def config_with(**sections):
    return {"zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"}, "train_batch_size": "auto", **sections}


def check_the_launchers_variables_start_zero():
    with utils.patch_environment(accelerate_use_deepspeed="true", accelerate_deepspeed_zero_stage=1):
        run = Run()
    assert run.accelerator.distributed_type == utils.DistributedType.DEEPSPEED
    assert (run.model.zero_optimization_stage(), run.model.train_batch_size()) == (1, 12)


def check_every_stage_trains_saves_and_resumes():
    for stage in range(4):
        model = Net(seed=RANK)
        model.shift.copy_(WEIGHTS["shift"])  # DeepSpeed gives all ranks rank 0's parameters, but not its buffers.
        run = zero(stage, model)
        assert (run.model.module.embed.weight.numel() == 0) == (stage == 3)
        if stage:
            run.epoch(save_at=2, folder=f"zero{stage}").assert_weights(WEIGHTS)
            torch.testing.assert_close(run.norms, NORMS, rtol=1e-4, atol=0)
            resumed = zero(stage, Net(seed=5))
            resumed.accelerator.load_state(f"zero{stage}")
            resumed.epoch(skip=2).assert_weights(WEIGHTS)
        else:
            run.epoch().assert_weights(WEIGHTS)


def check_every_stage_accumulates():
    for stage in (1, 2, 3):
        zero(stage, extra={"gradient_accumulation_steps": 3}).epoch().assert_weights(bare_torch(steps=3)[0])


def check_offloading_keeps_the_scripts_optimizer():
    def sgd(parameters):
        return torch.optim.SGD(parameters, 0.1, momentum=0.9)

    run = zero(3, extra={"optimizer": sgd}, offload_optimizer_device="cpu", offload_param_device="cpu")
    run.epoch().assert_weights(bare_torch(sgd)[0])


def check_offloaded_adam_trains_and_resumes():
    run = zero(2, offload_optimizer_device="cpu").epoch(save_at=2, folder="offloaded")
    assert type(run.optimizer.optimizer.optimizer).__name__ == "DeepSpeedCPUAdam"
    run.assert_weights(WEIGHTS)
    resumed = zero(2, Net(seed=5), offload_optimizer_device="cpu")
    resumed.accelerator.load_state("offloaded")
    resumed.epoch(skip=2).assert_weights(WEIGHTS)


def check_bf16_runs_in_the_engine():
    run = zero(2, extra={"mixed_precision": "bf16"}).epoch()
    assert (run.outputs.dtype, run.accelerator.mixed_precision) == (torch.bfloat16, "bf16")
    run.assert_weights(WEIGHTS, tolerance=0.05)


def check_dummies_fill_the_configs_auto_values():
    warmup = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")
    config = config_with(
        optimizer={"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto", "torch_adam": True}},
        scheduler={"type": "WarmupDecayLR", "params": warmup | {"warmup_type": "linear"}},
    )
    accelerator, model = fresh(deepspeed_plugin=DeepSpeedPlugin(config)), Net()
    optimizer = DummyOptim(model.parameters(), lr=0.02)
    model, optimizer, loader, schedule = accelerator.prepare(
        model, optimizer, DataLoader(data(), 6), DummyScheduler(optimizer, total_num_steps=12, warmup_num_steps=2)
    )
    rates = []
    for tokens, labels in loader:
        accelerator.backward(torch.nn.functional.cross_entropy(model(tokens), labels))
        optimizer.step()
        schedule.step()
        rates.append(round(schedule.get_last_lr()[0], 4))
    assert rates == [0, 0.01, 0.02, 0.015, 0.01, 0.005], rates
    accelerator.save_state("dummies")
    accelerator.load_state("dummies")


def check_a_reference_model_runs_beside_the_trained_one():
    for stage in (2, 3):
        run = zero(stage)
        reference = run.accelerator.prepare(Net().requires_grad_(False))
        run.epoch().assert_weights(WEIGHTS)
        tokens = torch.arange(7)
        torch.testing.assert_close(reference(tokens.to(run.accelerator.device)).cpu(), Net()(tokens))


def check_evaluation_mode_leaves_a_model_whole_and_in_its_own_type():
    accelerator, model = fresh(deepspeed_plugin=DeepSpeedPlugin(zero_stage=3), mixed_precision="bf16"), Net(seed=RANK)
    assert accelerator.prepare_model(model, evaluation_mode=True) is model
    torch.testing.assert_close(model.state_dict(), Net(seed=RANK).state_dict(), atol=0, rtol=0)


def check_zero3_weights_are_merged_and_saved_as_safetensors():
    zero(3).assert_exports(WEIGHTS)


def check_from_pretrained_returns_partitioned_parameters():
    from transformers import BertConfig, BertModel

    fresh(deepspeed_plugin=DeepSpeedPlugin(zero_stage=2))
    config = BertConfig(vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
    BertModel(config).save_pretrained("bert", is_main_process=RANK == 0)
    PartialState().wait_for_everyone()
    whole = BertModel.from_pretrained("bert")
    accelerator = fresh(deepspeed_plugin=DeepSpeedPlugin(zero_stage=3, zero3_init_flag=True))
    model = BertModel.from_pretrained("bert")
    assert all(p.numel() == 0 and p.ds_tensor.numel() * 2 == p.ds_numel for p in model.parameters())
    gathered = accelerator.get_state_dict(model)
    if RANK == 0:
        torch.testing.assert_close(gathered, dict(whole.state_dict()))
    with accelerator.deepspeed_plugin.zero3_init_context_manager(enable=False):
        assert all(p.numel() for p in BertModel.from_pretrained("bert").parameters())
    fresh(deepspeed_plugin=DeepSpeedPlugin(zero_stage=3, zero3_init_flag=False))
    assert all(p.numel() for p in BertModel.from_pretrained("bert").parameters())


def check_what_zero_does_differently_is_said():
    with warns("gradient_clipping 0.5"):
        run = zero(2, gradient_clipping=0.5).epoch()
    with raises(utils.UnsupportedError, "norm only"):
        run.accelerator.clip_grad_value_(run.model.parameters(), 1)
    with raises(ValueError, "Both the script and the DeepSpeed config define the optimizer"):
        Run(deepspeed_plugin=DeepSpeedPlugin(config_with(optimizer={"type": "AdamW"})))
    with raises(ValueError, '"auto" for steps_per_print'):
        Run(deepspeed_plugin=DeepSpeedPlugin(config_with(steps_per_print="auto")))
    with raises(utils.CheckpointError, "saved under DeepSpeed"):
        Run().accelerator.load_state("zero2")


def check_the_real_accelerate_sees_the_strategy_and_its_plugin():
    import accelerate

    plugin = utils.DeepSpeedPlugin(zero_stage=1)
    fresh(deepspeed_plugin=plugin, mixed_precision="bf16")
    theirs = accelerate.state.AcceleratorState()
    assert (theirs.distributed_type, theirs.deepspeed_plugin, theirs.mixed_precision) == ("DEEPSPEED", plugin, "bf16")
    assert accelerate.Accelerator().deepspeed_plugin is plugin, "some libraries make an Accelerator of their own"


run_checks(globals())
