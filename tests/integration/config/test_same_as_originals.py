"""Each rank gets what the real launcher would have given it. The differences are those of docs/launchers.md."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from rankcall.config.flags import dialects
from rankcall.config.settings import Given
from rankcall.config.sources.command_line import read_flags
from rankcall.model.finding import Refusal

from support.asking import CASES, ask, ranks, shape

FILES = {
    "s.py": "",
    "ds.json": "{}",
    "hostfile": "a slots=4\n# spare\nb slots=4\nc slots=4\n",
    "pair": "a slots=2\nb slots=2\n",
    "single.yaml": "distributed_type: 'NO'\ngpu_ids: '1'\nmixed_precision: bf16\ndebug: true\n",
    "legacy.yaml": "distributed_type: MULTI_GPU\nnum_processes: 2\nfp16: true\ndynamo_backend: INDUCTOR\n",
    "fsdp1.yaml": """distributed_type: FSDP
num_processes: 4
fsdp_config: {min_num_params: 2000, offload_params: true, sharding_strategy: 2, fsdp_auto_wrap_policy: SIZE_BASED_WRAP,
  fsdp_backward_prefetch_policy: BACKWARD_PRE, fsdp_state_dict_type: FULL_STATE_DICT}
""",
    "fsdp2.yaml": """distributed_type: FSDP
num_processes: 8
mixed_precision: bf16
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: false
  fsdp_activation_checkpointing: true
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_transformer_layer_cls_to_wrap: BertLayer,BertEmbeddings
  fsdp_ignored_modules: .*vision.*
parallelism_config:
  parallelism_config_dp_shard_size: 2
  parallelism_config_tp_size: 2
  parallelism_config_cp_size: 2
  parallelism_config_cp_comm_strategy: alltoall
dynamo_config: {dynamo_backend: EAGER, dynamo_mode: max-autotune, use_fullgraph: true, dynamo_use_dynamic: false}
""",
    "fp8.yaml": """distributed_type: MULTI_GPU
num_processes: 2
mixed_precision: fp8
fp8_config: {backend: TE, fp8_format: E4M3, margin: 1, amax_history_len: 16, use_autocast_during_eval: true,
  override_linear_precision: [false, true, false]}
""",
    "ds_file.yaml": """distributed_type: DEEPSPEED
num_processes: 4
deepspeed_config: {deepspeed_config_file: ds.json, zero3_init_flag: true, deepspeed_moe_layer_cls_names: Moe}
""",
    "ds_nodes.yaml": """distributed_type: DEEPSPEED
num_processes: 4
num_machines: 2
machine_rank: 1
main_process_ip: 198.51.100.10
main_process_port: 2222
mixed_precision: 'no'
deepspeed_config: {deepspeed_multinode_launcher: standard, zero_stage: 3, gradient_accumulation_steps: auto,
  gradient_clipping: auto, zero3_save_16bit_model: true, offload_param_device: cpu}
""",
}
TWO_NODES = "--num_machines 2 --machine_rank 1 --main_process_ip 198.51.100.10 --main_process_port 1234"
NO_SSH = "deepspeed --no_ssh --master_addr 198.51.100.10 -H hostfile"
# The command, the number of GPUs, and inherited variables.
MATRIX = [
    ("accelerate s.py --lr 1 -m", 0, {}),
    ("accelerate s.py", 1, {"ACCELERATE_MIXED_PRECISION": "fp16", "OMP_NUM_THREADS": "7"}),
    ("accelerate s.py", 4, {}),
    ("accelerate --num_processes 1 --gpu_ids 2 s.py", 4, {}),
    ("accelerate --num_processes 2 s.py", 1, {}),
    ("accelerate --cpu --num_cpu_threads_per_process 3 s.py", 4, {}),
    ("accelerate -m --num-processes 2 --mixed-precision=bf16 --debug pkg.mod --num_processes 9", 4, {}),
    ("accelerate --multi_gpu --no_python --enable_cpu_affinity --gpu_ids 1,3 --num_processes 2 /bin/sh x", 4, {}),
    (f"accelerate --multi_gpu --num_processes 5 {TWO_NODES} s.py", 4, {}),
    (f"accelerate {TWO_NODES} --same_network --max_restarts 2 --role trainer s.py", 4, {}),
    (f"accelerate --multi_gpu --num_processes 4 {TWO_NODES} --rdzv_backend c10d s.py", 4, {}),
    ("accelerate --multi_gpu --main_process_port 1234 --gradient_accumulation_steps 4 s.py", 2, {}),
    ("accelerate --dynamo_backend inductor --dynamo_mode reduce-overhead --dynamo_use_dynamic s.py", 2, {}),
    ("accelerate --dynamo_backend eager --dynamo_use_fullgraph --dynamo_use_regional_compilation s.py", 1, {}),
    ("accelerate --mixed_precision fp8 --fp8_backend te --fp8_amax_compute_algo max s.py", 2, {}),
    ("accelerate --multi_gpu s.py 'shard-${local_rank}'", 2, {"hf_home": "/data", "https_proxy": "proxy:1"}),
    ("accelerate s.py 'shard-${local_rank}'", 1, {"hf_home": "/data"}),
    ("accelerate --use_fsdp s.py", 2, {}),
    ("accelerate --use_fsdp s.py", 1, {}),
    ("accelerate --use_fsdp --fsdp_sharding_strategy HYBRID_SHARD --fsdp_use_orig_params False s.py", 2, {}),
    ("accelerate --use_fsdp --fsdp_version 2 --use_parallelism_config --parallelism_config_sp_size 2 s.py", 2, {}),
    ("accelerate --use_deepspeed s.py", 1, {"PYTHONPATH": "/opt/lib"}),
    ("accelerate --use_deepspeed --zero_stage 3 --gradient_clipping 1 --zero3_init_flag True s.py", 2, {}),
    ("accelerate --use_deepspeed --gradient_accumulation_steps 4 --offload_optimizer_device cpu s.py", 2, {}),
    ("accelerate --config_file single.yaml s.py", 4, {}),
    ("accelerate --config_file single.yaml --num_processes 4 s.py", 4, {}),
    ("accelerate --config_file single.yaml --multi_gpu --gpu_ids all --num_processes 4 s.py", 4, {}),
    ("accelerate --config_file legacy.yaml s.py", 2, {}),
    ("accelerate --config_file legacy.yaml --mixed_precision no --dynamo_backend no --num_processes 1 s.py", 2, {}),
    (
        "accelerate --config_file legacy.yaml --main_process_port 1234 s.py",
        2,
        {"PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_MASTER_ADDR": "job-0"},
    ),
    ("accelerate --config_file fsdp1.yaml s.py", 4, {}),
    ("accelerate --config_file fsdp2.yaml s.py", 8, {}),
    ("accelerate --config_file fsdp2.yaml --fsdp_reshard_after_forward true --dynamo_mode default s.py", 8, {}),
    ("accelerate --config_file fsdp2.yaml --multi_gpu s.py", 8, {}),
    ("accelerate --config_file fp8.yaml s.py", 2, {}),
    ("accelerate --config_file ds_file.yaml s.py", 4, {}),
    ("accelerate --config_file ds_nodes.yaml --zero_stage 1 s.py", 2, {}),
    (
        "accelerate --config_file ds_nodes.yaml --deepspeed_multinode_launcher nossh --deepspeed_hostfile pair s.py",
        2,
        {},
    ),
    ("accelerate --config_file stuck-in-prepare/node1.yaml s.py", 2, {}),
    ("accelerate --config_file two-ports/node0.json s.py", 2, {}),
    ("accelerate --config_file the-test-that-lied/docker.yaml s.py", 8, {}),
    ("accelerate --config_file the-test-that-lied/deepspeed.yaml s.py", 2, {}),
    ("torchrun s.py a --nnodes 3", 4, {"MASTER_ADDR": "elsewhere", "MASTER_PORT": "1"}),
    ("torchrun --standalone --nproc-per-node=4 -m pkg.mod", 4, {"PYTHON_EXEC": "/bin/sh"}),
    ("torchrun --nproc_per_node 2 --master_port 1234 --no-python /bin/sh x", 4, {"OMP_NUM_THREADS": "5"}),
    ("torchrun --nnodes 2 --node_rank 1 --master_addr node0 --role r --max-restarts 3 s.py", 4, {}),
    ("torchrun --nnodes 2:2 --master_addr unused --rdzv_endpoint node0:77 --rdzv_id 5 s.py", 4, {}),
    (
        "torchrun --nnode=2 --nproc_per=3 --rdzv-backend c10d --rdzv-endpoint [2001:db8::1]:400 --node_rank 1 s.py",
        4,
        {},
    ),
    ("torchrun --signals-to-handle SIGTERM,SIGUSR1 s.py", 4, {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "9"}),
    ("torchrun --nnodes 3 s.py", 4, {"PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_NPROC_PER_NODE": "2"}),
    ("torchrun --shutdown-timeout 0 s.py", 4, {"PET_MODULE": "1", "PET_STANDALONE": "0"}),
    ("deepspeed s.py --deepspeed ds.json", 4, {}),
    ("torchrun --nproc_per_node 2 s.py 'a${local_rank}b' '$local_rank' '$$5 $rank ${local_rank'", 4, {"lower": "1"}),
    ("torchrun --nproc_per_node 2 --no_python /bin/sh -c 'echo $$ ${local_rank}'", 4, {}),
    ("deepspeed s.py '${local_rank}' '$$'", 2, {}),
    ("deepspeed s.py", 2, {"CUDA_VISIBLE_DEVICES": "1,0"}),
    ("deepspeed --num_gpus 2 --master_port 1234 --master_addr unused --no_local_rank s.py", 4, {}),
    ("deepspeed --num_gpu=1 --num_nodes -1 --module pkg.mod", 4, {}),
    ("deepspeed --include localhost:3,1 --no_python /bin/sh", 4, {"CUDA_VISIBLE_DEVICES": "0"}),
    ("deepspeed -e localhost:1 --hostfile absent s.py", 4, {}),
    (f"{NO_SSH} --node_rank 2 s.py", 4, {}),
    (f"{NO_SSH} --node_rank 1 --num_nodes 2 --num_gpus 3 s.py", 4, {}),
    (f"{NO_SSH} --node_rank 1 --include c:3,0@a:1,2 s.py", 4, {}),
    (f"{NO_SSH} --node_rank 1 --exclude b s.py", 4, {}),
]
# torchrun's agent adds these after the point of capture; the real runs below compare them.
OF_THE_AGENT = ("RANK", "LOCAL_", "WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_", "TORCH_NCCL_")
ADDED = {"LOCAL_WORLD_SIZE"}  # DeepSpeed's launcher leaves it out.
# Accelerate writes these defaults as 1 and then reads them as booleans.
SAME_MEANING = {
    "ACCELERATE_FP8_ENABLE_FSDP_FLOAT8_ALL_GATHER": {"1": "True"},
    "ACCELERATE_FP8_PAD_INNER_DIM": {"1": "True"},
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    shutil.copytree(CASES, folder, dirs_exist_ok=True)
    for name, text in FILES.items():
        (folder / name).write_text(text)
    rows = [{"command": command, "gpus": gpus, "environ": environ} for command, gpus, environ in MATRIX]
    (folder / "rows.json").write_text(json.dumps(rows))
    command = [sys.executable, Path(__file__).with_name("originals.py"), "rows.json", "results.json"]
    env = os.environ | {"HF_HOME": str(folder), "DS_ACCELERATOR": "cpu"}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return folder, json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("row", range(len(MATRIX)), ids=[command for command, _, _ in MATRIX])
def test_ranks_get_the_originals_command_and_environment(originals, row, monkeypatch):
    (folder, results), (command, gpus, environ) = originals, MATRIX[row]
    monkeypatch.chdir(folder)
    theirs, request = results["rows"][row], ask(command, gpus=gpus, **environ)
    ours = ranks(request, environ)
    assert [command for command, _ in ours] == [command for command, _ in theirs["ranks"]]
    skipped = OF_THE_AGENT if "elastic" in theirs else ()
    for (_, our_env), (_, their_env) in zip(ours, theirs["ranks"], strict=True):
        expected = {name: SAME_MEANING.get(name, {}).get(value, value) for name, value in their_env.items()}
        expected = {name: value for name, value in expected.items() if not name.startswith(skipped)}
        assert {n: v for n, v in our_env.items() if n not in ADDED and not n.startswith(skipped)} == expected
    if "elastic" in theirs:
        assert_same_meeting(request, ours[0][1], theirs["elastic"])


def assert_same_meeting(request, env, theirs):
    nodes, node_rank, count, address, port = shape(request)
    assert (nodes, count, request.shutdown_timeout) == (theirs["nodes"], theirs["ranks"], theirs["shutdown_timeout"])
    assert (env["ROLE_NAME"], env["TORCHELASTIC_SIGNALS_TO_HANDLE"]) == (theirs["role"], theirs["signals"])
    assert env["TORCHELASTIC_MAX_RESTARTS"] == str(theirs["max_restarts"])
    if theirs["endpoint"] == "localhost:0":
        assert (port, env["TORCHELASTIC_RUN_ID"]) == (0, "run")
        return
    assert (node_rank, env["TORCHELASTIC_RUN_ID"]) == (theirs["node_rank"], theirs["run_id"])
    assert f"{address}:{port}" == theirs["endpoint"].replace("[", "").replace("]", "")


@pytest.mark.parametrize("launcher", ["accelerate", "torchrun", "deepspeed"])
def test_every_flag_of_the_original_is_known_by_name(originals, launcher):
    """Also to `rankcall launch`, and with a value just where the original takes one."""
    flags = originals[1]["flags"][launcher]
    assert len(flags) > 25
    for dialect in (launcher, "launch"):
        groups = dialects.GROUPS[dialect]
        for flag in flags.keys() - {"-h", "--help"}:
            try:
                rest = read_flags([flag, "1", "s.py"], groups, Given(()), "test", abbreviations=False)
            except Refusal as refusal:
                assert flags[flag] and refusal.finding.summary.startswith(f"{flag} is '1'")
            else:
                assert rest == (["s.py"] if flags[flag] else ["1", "s.py"]), flag


def test_real_runs_of_torchrun_on_two_nodes_give_the_same_variables(tmp_path):
    script = "import json, os, sys; json.dump(dict(os.environ), open(sys.argv[1] + os.environ['RANK'], 'w'))"
    (tmp_path / "dump.py").write_text(script)
    env = {name: os.environ[name] for name in ("PATH", "XDG_STATE_HOME")} | {"ACCELERATE_USE_CPU": "false"}
    for name, launcher in (
        ("theirs", ["torchrun"]),
        ("ours", ["rankcall", "torchrun", "--no_probe", "--no_preflight"]),
    ):
        with socket.create_server(("127.0.0.1", 0)) as free:
            flags = f"--nnodes 2 --master_addr 127.0.0.1 --master_port {free.getsockname()[1]} --rdzv_id 7".split()
        nodes = [
            subprocess.Popen(
                [*launcher, *flags, f"--node_rank={node}", f"--nproc_per_node={node + 1}", "dump.py", name], env=env
            )
            for node in (0, 1)
        ]
        assert [node.wait(240) for node in nodes] == [0, 0]
    for rank in range(3):
        theirs, ours = (json.loads((tmp_path / f"{name}{rank}").read_text()) for name in ("theirs", "ours"))
        assert ours.keys() >= theirs.keys()
        # torchrun turns the address into a name; the port and the error file are each run's own.
        differing = {name for name in theirs if ours[name] != theirs[name]}
        assert differing <= {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_ERROR_FILE"}


HIDDEN_BEHAVIOUR = """\
import os, sys
from torch.distributed.elastic.multiprocessing.errors import record

@record
def main():
    import torch.distributed as dist
    dist.init_process_group("gloo")
    print("told", sys.argv[1], os.environ["TORCHELASTIC_USE_AGENT_STORE"], os.environ["TORCHELASTIC_RUN_ID"])
    raise ValueError("recorded")

main()
"""


def test_real_runs_of_torchrun_agree_on_what_only_variables_ask_for(tmp_path):
    (tmp_path / "job.py").write_text(HIDDEN_BEHAVIOUR)
    env = os.environ | {
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "${role_name}/${rank}/${local_rank}/$other> ",
    }
    seen = []
    for name, launcher in (("theirs", ["torchrun"]), ("ours", ["rankcall", "torchrun"])):
        flags = f"--rdzv_backend c10d --rdzv_endpoint localhost:0 --rdzv_id job7 --tee 1 --log_dir {name}".split()
        done = subprocess.run([*launcher, *flags, "job.py", "s${local_rank}"], env=env, capture_output=True, text=True)
        (folder,) = (tmp_path / name).glob("job7_*")
        files = sorted(str(path.relative_to(folder)) for path in folder.rglob("*.*"))
        seen.append((done.returncode, [line for line in done.stdout.splitlines() if "told" in line], files))
    assert seen[0] == seen[1]
    assert seen[1][1:] == (
        ["default/0/0/$other> told s0 False job7"],
        ["attempt_0/0/error.json", "attempt_0/0/stdout.log"],
    )
