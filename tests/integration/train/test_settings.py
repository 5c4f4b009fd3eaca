"""Wrong or idle settings are named, with what to do."""

import json
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader

from rankcall import Accelerator, PartialState, utils
from rankcall.train import devices, group
from rankcall.train.environment import Seat, find_seat
from rankcall.utils import DeepSpeedPlugin, FullyShardedDataParallelPlugin, RankcallWarning, UnsupportedError

UNUSED_SEED = utils.DataLoaderConfiguration(data_seed=1)


def test_importing_the_package_loads_no_torch_and_the_api_loads_no_extra():
    script = """
import sys, rankcall
assert "torch" not in sys.modules
import torch
before = set(sys.modules)
from rankcall import Accelerator
from rankcall.utils.dataclasses import DistributedType
import rankcall.logging, rankcall.tracking
Accelerator(cpu=True)
new = {name for name in set(sys.modules) - before if name.split(".")[0] not in (*sys.stdlib_module_names, "rankcall")}
assert not new, new
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: Accelerator(mixed_precision="bf8"), ValueError, "Choose one of: no, fp16, bf16, fp8"),
        (lambda: Accelerator(gradient_accumulation_steps=0), ValueError, "must be 1 or more"),
        (lambda: Accelerator(torch_tp_plugin=object()), UnsupportedError, "ParallelismConfig"),
        (lambda: utils.ParallelismConfig(sp_size=2), UnsupportedError, "sequence parallelism"),
        (lambda: utils.ParallelismConfig(tp_size=0), ValueError, "tp_size is 0"),
        (lambda: Accelerator().tensor_parallel_rank, RuntimeError, "no mesh"),
        (lambda: Accelerator(megatron_lm_plugin=object()), UnsupportedError, "Megatron"),
        (lambda: Accelerator(deepspeed_plugins={"a": None}), UnsupportedError, "several DeepSpeed plugins"),
        (lambda: Accelerator(log_with="tensorbord"), ValueError, "GeneralTracker"),
        (lambda: Accelerator(fsdp_plugin=object()), TypeError, "imported from `rankcall.utils`"),
        (lambda: Accelerator(kwargs_handlers=[object()]), TypeError, "imported from `rankcall.utils`"),
        (lambda: Accelerator(kwargs_handlers=[utils.AutocastKwargs()] * 2), ValueError, "two AutocastKwargs"),
        (lambda: Accelerator(kwargs_handlers=[utils.AORecipeKwargs()]), ValueError, "mixed_precision is 'no'"),
        (lambda: Accelerator().prepare(utils.DummyOptim([])), ValueError, "needs DeepSpeed"),
        (lambda: Accelerator().state.select_deepspeed_plugin, UnsupportedError, "one plugin"),
        (lambda: Accelerator().reduce(torch.ones(1), "none"), ValueError, "sum, mean, max, min"),
        (lambda: Accelerator().reduce(1.5), TypeError, "got a float"),
        (lambda: FullyShardedDataParallelPlugin(sharding_strategy="FULL"), ValueError, "FULL_SHARD, SHARD_GRAD_OP"),
        (lambda: FullyShardedDataParallelPlugin(state_dict_type="LOCAL_STATE_DICT"), UnsupportedError, "SHARDED_STATE"),
        (lambda: DeepSpeedPlugin("nowhere.json"), ValueError, "nowhere.json cannot be read"),
        (lambda: DeepSpeedPlugin('{"a": 1,\n}'), ValueError, "not valid JSON.*line"),
        (lambda: DeepSpeedPlugin({"fp16": {"enabled": True}}).set_mixed_precision("bf16"), ValueError, "enables fp16"),
        (lambda: exec("from rankcall.utils import save_fsdp_model"), ImportError, "save_state"),
    ],
)
def test_a_wrong_setting_is_named(action, error, message):
    with pytest.raises(error, match=message):
        action()


@pytest.mark.parametrize(
    ("variables", "error", "message"),
    [
        ({"world_size": 4}, RuntimeError, "WORLD_SIZE=4 says that this process is one of several, but RANK is unset"),
        ({"world_size": 2, "rank": 1}, RuntimeError, "MASTER_ADDR is unset"),
        ({"world_size": "two"}, ValueError, "WORLD_SIZE=two is not a whole number"),
        ({"accelerate_use_fsdp": "maybe"}, ValueError, "ACCELERATE_USE_FSDP=maybe is neither true nor false"),
        ({"accelerate_use_fsdp": "1", "accelerate_use_deepspeed": "true"}, ValueError, "Both FSDP and DeepSpeed"),
        ({"accelerate_use_parallelism_config": 1, "parallelism_config_tp_size": 2}, ValueError, "needs 2 ranks"),
        ({"accelerate_mixed_precision": "fp8", "accelerate_fp8_backend": "TE"}, UnsupportedError, "fp8 backend TE"),
    ],
)
def test_a_wrong_environment_is_named(variables, error, message):
    with utils.patch_environment(**variables), pytest.raises(error, match=message):
        Accelerator()


@pytest.mark.parametrize(
    ("variables", "action", "message"),
    [
        ({"slurm_step_num_tasks": 4}, Accelerator, "each will train alone"),
        ({"pjrt_device": "TPU", "accelerate_use_cpu": 0, "accelerate_torch_device": "cpu"}, PartialState, "no XLA"),
        ({"local_rank": 1}, PartialState, "each will train alone"),
        ({"accelerate_gradient_accumulation_steps": 4}, lambda: Accelerator(gradient_accumulation_steps=2), "beats"),
        ({}, lambda: DeepSpeedPlugin({"zero_optimization": {"stage": 1}}, zero_stage=3), "zero_stage=3 has no effect"),
        ({}, lambda: DeepSpeedPlugin(zero3_init_flag=True), "no effect at ZeRO stage 2"),
        ({}, lambda: FullyShardedDataParallelPlugin(use_orig_params=False), "use_orig_params has no effect"),
        ({}, lambda: Accelerator().reduce(torch.ones(1), scale=2), "no effect"),
        ({}, lambda: Accelerator(split_batches=True), "Accelerate 1.16 ignores the argument"),
        ({}, lambda: utils.DummyScheduler(None, name="cosine", num_warmup_steps=5), "name, num_warmup_steps"),
        ({}, lambda: Accelerator(log_with="comet_ml"), "logs nothing.*pip install comet_ml"),
        ({}, lambda: utils.DummyOptim([], fused=True), "no effect, as in Accelerate: fused"),
        ({}, lambda: Accelerator(dataloader_config=UNUSED_SEED).prepare(DataLoader([1])), "data_seed has no effect"),
    ],
)
def test_an_idle_or_risky_setting_warns_at_the_scripts_line(variables, action, message):
    with utils.patch_environment(**variables), pytest.warns(RankcallWarning, match=message) as caught:
        action()
    assert caught[0].filename == __file__


def test_a_name_that_comes_from_accelerate_says_so_where_that_is_missing(monkeypatch):
    monkeypatch.setattr("rankcall.train.borrowed.is_installed", lambda package: False)
    with pytest.raises(ImportError, match=r"`init_empty_weights`.*pip install 'rankcall\[accelerate\]'"):
        from rankcall import init_empty_weights  # noqa: F401
    with pytest.raises(ImportError, match=r"`FSDP_MODEL_NAME`.*pip install"):
        from rankcall.utils.constants import FSDP_MODEL_NAME  # noqa: F401
    assert pickle.whichmodule(object(), "nowhere") == "__main__", "it asks every loaded module"


@pytest.mark.parametrize(("current", "told"), [(1, None), (0, torch.device("cuda", 0))])
def test_nccl_is_told_of_a_gpu_that_is_not_the_local_ranks(monkeypatch, current, told):
    options = {}
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda backend, **given: options.update(given))
    group.join(Seat(1, 2, 1, 2), torch.device("cuda", current), "nccl2")
    assert options.get("device_id") == told and options["rank"] == 1


def test_a_slurm_batch_script_that_runs_once_is_not_warned(recwarn):
    with utils.patch_environment(slurm_ntasks=4, slurm_procid=0):
        assert Accelerator().num_processes == 1
    assert not recwarn


def test_mpirun_ranks_find_their_seat():
    names = {"rank": 5, "size": 8, "local_rank": 1, "local_size": 4}
    with utils.patch_environment(**{f"ompi_comm_world_{name}": value for name, value in names.items()}):
        assert find_seat() == Seat(5, 8, 1, 4)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_deepspeed_config_file_takes_auto_values_from_the_launcher(tmp_path, encoding):
    config = {"zero_optimization": {"stage": "auto"}, "gradient_clipping": "auto", "bf16": {"enabled": "auto"}}
    (tmp_path / "ds.json").write_text(json.dumps(config, indent=1), encoding, newline="\r\n")
    variables = {"accelerate_deepspeed_zero_stage": 3, "accelerate_gradient_clipping": 0.5}
    with utils.patch_environment(accelerate_deepspeed_config_file=tmp_path / "ds.json", **variables):
        plugin = DeepSpeedPlugin()
    assert (plugin.zero_stage, plugin.get_value("gradient_clipping"), plugin.zero3_init_flag) == (3, 0.5, True)
    assert plugin.set_mixed_precision("bf16") == "bf16" and plugin.get_value("bf16.enabled") is True


def test_cpu_affinity_follows_the_gpus_pci_device(tmp_path, monkeypatch):
    (tmp_path / "0000:3b:00.0").mkdir()
    (tmp_path / "0000:3b:00.0" / "local_cpulist").write_text("0-2,8\n")
    gpu, bound = SimpleNamespace(pci_domain_id=0, pci_bus_id=0x3B, pci_device_id=0), []
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {1, 2, 3, 8})
    monkeypatch.setattr("os.sched_setaffinity", lambda pid, cores: bound.append(cores))
    devices.bind_to_nearby_cores(torch.device("cuda", 0), tmp_path)
    assert bound == [{1, 2, 8}]


def test_batches_reach_the_device_unless_placement_is_off():
    with utils.patch_environment(accelerate_torch_device="meta"):
        accelerator = Accelerator()
    loaders = accelerator.prepare(*(DataLoader([{"x": 1.0}]) for _ in range(2)), device_placement=[True, False])
    assert [next(iter(loader))["x"].device.type for loader in loaders] == ["meta", "cpu"]
    assert accelerator.prepare(torch.nn.Linear(1, 1)).weight.is_meta


def test_the_batch_size_shrinks_until_it_fits():
    tried = []

    @utils.find_executable_batch_size(starting_batch_size=10)
    def train(batch_size, limit):
        tried.append(batch_size)
        torch.empty(2**60 if batch_size > limit else 1, dtype=torch.uint8)
        return batch_size

    assert (train(8), tried) == (8, [10, 9, 8])
    with pytest.raises(RuntimeError, match=r"No batch size fits.*allocate"):
        train(0)
    with pytest.raises(RuntimeError, match="size"):
        utils.find_executable_batch_size(lambda size: torch.ones(size) + torch.ones(3))()


def test_profiling_leaves_a_trace(tmp_path):
    handler = utils.ProfileKwargs(activities=["cpu"], output_trace_dir=tmp_path)
    with Accelerator(kwargs_handlers=[handler]).profile():
        torch.ones(2) @ torch.ones(2)
    assert "aten::matmul" in (tmp_path / "profile_0.json").read_text()
