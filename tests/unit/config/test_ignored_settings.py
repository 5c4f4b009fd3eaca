"""What the original launchers get wrong in silence is mended, or draws a warning."""

from pathlib import Path

import pytest

from rankcall.config.reader import read_request

from support.asking import CASES, TWO_GPUS, ask, ranks, said, shape

NVME = "--use_deepspeed --offload_param_device nvme --offload_param_nvme_path /scratch"


@pytest.mark.parametrize(
    ("flags", "config"),
    [
        ("--cpu --num_processes 4", None),
        ("--num_processes 4", None),
        ("", (CASES / "the-test-that-lied/cpu.yaml").read_text()),
        ("--num_processes 4", "distributed_type: 'NO'\nuse_cpu: true\n"),
        ("--cpu --num_processes 4", TWO_GPUS),
    ],
)
def test_several_cpu_processes_are_really_started(flags, config):
    request = ask(f"accelerate {flags} s.py", config)
    assert [(env["RANK"], env["ACCELERATE_USE_CPU"]) for _, env in ranks(request)] == [(n, "true") for n in "0123"]
    assert (request.device, request.warnings) == ("cpu", []) and "KMP_AFFINITY" not in request.exports


@pytest.mark.fires("config-ignored")
@pytest.mark.parametrize(
    ("command", "config", "words", "absent"),
    [
        ("accelerate --gradient_accumulation_steps 4", None, "without DeepSpeed", "GRADIENT_ACCUMULATION"),
        ("accelerate --fsdp_version 2", TWO_GPUS, "without FSDP", "FSDP"),
        (
            "accelerate",
            TWO_GPUS + "fsdp_config: {fsdp_version: 2}\n",
            "fsdp_config in config.yaml has no effect",
            "FSDP",
        ),
        ("accelerate", TWO_GPUS + "enable_cpu_affinity: true\n", "pass --enable_cpu_affinity", "AFFINITY"),
        ("accelerate", TWO_GPUS + "use_cpu: true\n", "pass --cpu", "USE_CPU"),
        (
            "accelerate --num_machines 2 --main_process_ip a",
            TWO_GPUS + "rdzv_backend: c10d\n",
            "own machine_rank",
            None,
        ),
        ("accelerate --num_processes 2", "distributed_type: 'NO'\n", "one process runs", None),
        ("accelerate --use_deepspeed --dynamo_backend inductor", None, "no effect with DeepSpeed", "DYNAMO"),
        ("accelerate --cpu --mixed_precision fp16", None, "computes in fp32", None),
        ("accelerate --cpu --use_fsdp", None, "fall back to DDP", None),
        ("accelerate --machine_rank 1", TWO_GPUS, "this node trains alone", None),
        ("deepspeed --hostfile absent", None, "runs on this host alone", None),
        ("torchrun --rdzv_conf is_host=1", None, "is_host in --rdzv_conf", None),
    ],
)
def test_a_setting_that_has_no_effect_draws_a_warning(command, config, words, absent):
    request = ask(f"{command} s.py", config, gpus=2)
    assert said(request.warnings).startswith("config-ignored") and words in said(request.warnings)
    assert not [name for name in request.exports if absent and absent in name]


@pytest.mark.spares("config-ignored")
def test_the_same_setting_where_it_has_an_effect_draws_none():
    request = ask("accelerate --use_deepspeed --gradient_accumulation_steps 4 s.py", gpus=2)
    assert (request.exports["ACCELERATE_GRADIENT_ACCUMULATION_STEPS"], request.warnings) == ("4", [])


def test_a_total_that_does_not_divide_is_rounded_down_aloud():
    request = ask("accelerate --multi_gpu --num_processes 5 --num_machines 2 --main_process_ip a s.py")
    assert (request.shape.ranks.value, request.shape.world.value) == (2, 4)
    assert "4 ranks run" in said(request.warnings)


def test_cpu_keeps_the_strategy():
    request = ask("launch --cpu s.py", (CASES / "the-test-that-lied/deepspeed.yaml").read_text())
    names = ("ACCELERATE_USE_CPU", "ACCELERATE_USE_DEEPSPEED", "ACCELERATE_DEEPSPEED_ZERO_STAGE")
    assert [request.exports[name] for name in names] == ["true", "true", "2"]


def test_the_nvme_path_reaches_the_ranks():
    assert ask(f"accelerate {NVME} s.py").exports["ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_NVME_PATH"] == "/scratch"


def test_deepspeed_on_two_machines_without_a_hostfile_is_one_job():
    request = ask(
        "accelerate --use_deepspeed --num_processes 4 --num_machines 2 --machine_rank 1 --main_process_ip a s.py"
    )
    assert (shape(request), request.start) == ((2, 1, 2, "a", 29500), None)


def test_num_gpus_keeps_to_the_visible_gpus():
    assert ask("deepspeed --num_gpus 2 s.py", CUDA_VISIBLE_DEVICES="5,6,7").exports["CUDA_VISIBLE_DEVICES"] == "5,6"
    assert "the ranks use GPUs 0 to 1" in said(ask("deepspeed --num_gpus 2 s.py", CUDA_VISIBLE_DEVICES="5").warnings)


def test_torchruns_ranks_on_a_host_without_gpus_are_kept_in_step(no_gpu):
    request = ask("torchrun --nproc_per_node 2 s.py")
    assert (request.exports["ACCELERATE_USE_CPU"], request.warnings) == ("true", [])
    Path("s.py").write_text("from transformers import Trainer\n")
    assert "rankcall sets ACCELERATE_USE_CPU" in said(ask("torchrun --nproc_per_node 2 s.py").warnings)
    assert "ACCELERATE_USE_CPU" not in ask("torchrun --nproc_per_node 2 s.py", ACCELERATE_USE_CPU="false").exports
    for command in ("deepspeed --num_gpus 2 s.py", "torchrun --nproc_per_node 2 s.py --deepspeed ds.json"):
        assert "ACCELERATE_USE_CPU" not in ask(command).exports
        assert "InitProcessGroupKwargs" in said(ask(command).warnings)


@pytest.mark.parametrize("sign", ["dev/kfd", "dev/dri/renderD128", "sys/bus/pci/devices/0000:17:00.0/class"])
def test_no_host_with_a_sign_of_an_accelerator_is_moved_to_its_cpus(no_gpu, sign):
    Path("root", sign).parent.mkdir(parents=True, exist_ok=True)
    Path("root", sign).write_text("0x120000\n")
    assert "ACCELERATE_USE_CPU" not in ask("torchrun --nproc_per_node 2 s.py").exports


@pytest.mark.parametrize(("driver", "disabled"), [("535.104.05", "1"), ("550.54.14", None)])
def test_peer_to_peer_is_turned_off_on_rtx_40_cards_with_an_old_driver(driver, disabled):
    for bus in ("01", "02"):
        Path(f"root/proc/driver/nvidia/gpus/{bus}").mkdir(parents=True)
        Path(f"root/proc/driver/nvidia/gpus/{bus}/information").write_text("Model: \t NVIDIA GeForce RTX 4090\n")
    Path("root/proc/driver/nvidia/version").write_text(
        f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {driver}  Sat\n"
    )
    assert ask("accelerate s.py", TWO_GPUS).exports.get("NCCL_P2P_DISABLE") == disabled


def test_an_inherited_agent_store_does_not_reach_deepspeeds_ranks():
    ((_, env),) = ranks(ask("deepspeed s.py"), {"TORCHELASTIC_USE_AGENT_STORE": "True"})
    assert "TORCHELASTIC_USE_AGENT_STORE" not in env


def test_check_needs_no_script_and_gives_even_one_rank_its_variables():
    request = read_request("launch", ["--cpu"], {}, len, needs_program=False)
    assert (request.program, request.protocol) == (None, "torchrun")
