import json
import shlex
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rankcall.config.flags import dialects
from rankcall.config.reader import read_request
from rankcall.config.resolve.options import read_options
from rankcall.config.sources.refused_command import peek_run_dir
from rankcall.model.codes import Code
from rankcall.model.finding import Refusal

from support.asking import CASES, TWO_GPUS, ask, refusal, said, shape

TWO_NODES = TWO_GPUS + "num_machines: 2\n"
SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))


@pytest.mark.spares("config-invalid")
@pytest.mark.spares("config-conflict")
@pytest.mark.parametrize("path", sorted([*CASES.glob("*/*.yaml"), *CASES.glob("*/*.json")]), ids=lambda path: path.name)
def test_every_config_of_the_cases_loads(path, monkeypatch, workplace):
    monkeypatch.chdir(path.parent)
    request, written = ask(f"accelerate --config_file {path.name} {workplace}/s.py"), yaml.safe_load(path.read_text())
    nodes, node_rank, ranks, _, _ = shape(request)
    assert (nodes, node_rank, nodes * ranks) == tuple(
        written[key] for key in ("num_machines", "machine_rank", "num_processes")
    )
    assert {warning.code for warning in request.warnings} <= {Code.CONFIG_IGNORED}


@pytest.mark.fires("config-invalid")
@pytest.mark.parametrize(
    ("config", "words"),
    [
        (TWO_GPUS + "num_machine: 2\n", ["'num_machine' in config.yaml:3", "Did you mean num_machines?"]),
        (TWO_GPUS + "zero_stage: 2\n", ["config.yaml:3", "Indent it under deepspeed_config"]),
        (TWO_GPUS + "join_timeout: 2\n", ["pass --join_timeout"]),
        (TWO_GPUS + "main_process_port: 70000\n", ["main_process_port in config.yaml:3", "the nearest is 65535"]),
        (TWO_GPUS + "mixed_precision: bfp16\n", ["config.yaml:3", "Did you mean"]),
        (TWO_GPUS + "num_machines: two\n", ["'two'", "not a whole number"]),
        (TWO_GPUS + "num_machines: 1.5\n", ["num_machines in config.yaml:3"]),
        (TWO_GPUS + "num_machines:\n  a: 1\n", ["is a section"]),
        (TWO_GPUS + "fsdp_config: yes\n", ["not a section"]),
        (TWO_GPUS + "fsdp_config:\n\tfsdp_version: 2\n", ["config.yaml:4", "tabs"]),
        (TWO_GPUS + "debug: \x07\n", ["config.yaml:3", "control character"]),
        ("distributed_type: MULTIGPU\n", ["config.yaml:1", "Did you mean MULTI_GPU?"]),
        (
            "distributed_type: FSDP\nfsdp_config:\n  fsdp_version: 3\n",
            ["fsdp_version in config.yaml:3", "nearest is 2"],
        ),
        ("distributed_type: XLA\n", ["rankcall watch"]),
        ("compute_environment: AMAZON_SAGEMAKER\nregion: x\n", ["SageMaker", "rankcall watch"]),
        (TWO_GPUS + "mpirun_config: {mpirun_hostfile: h}\n", ["mpirun_hostfile in config.yaml:3", "rankcall watch"]),
        ("```yaml\n" + TWO_GPUS + "```\n", ["config.yaml:1", "Delete the lines with ```"]),
        ('{\n// mine\n"a": 1,\n"b": 2}', ["Delete the comment"]),
        ("num_processes: 2\n", ["has no distributed_type"]),
        ("", ["holds no settings"]),
        ("- a\n- b\n", ["holds no settings"]),
        ('{"distributed_type": "NO",\n "debug": ', ["config.yaml:2 cannot be read"]),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\0", ["config.yaml"]),
        (TWO_NODES + "main_process_ip: /opt/cuda.bashrc\n", ["main_process_ip in config.yaml:4", "is a path"]),
        (TWO_NODES + "main_process_ip: http://node0\n", ["is a URL"]),
        (TWO_NODES + "main_process_ip: node0:29500\n", ["holds a port"]),
        (TWO_NODES + "main_process_ip: 10.0.0.1 10.0.0.2\n", ["white space"]),
        (TWO_NODES + "main_process_ip: 10.0.0.256\n", ["neither a host name nor an IP address"]),
    ],
)
def test_a_bad_config_is_refused_with_its_place_and_a_fix(config, words):
    message = refusal("launch s.py", config)
    assert message.startswith("config-invalid") and all(word in message for word in words), message


@pytest.mark.parametrize(
    ("config", "limit"),
    [
        ("#" * 70_000, "limit of 64 KiB"),
        ("a: " + "[" * 30_000, "nested more than 16 deep"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(60)), "10,000 values"),
        ("a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60)), "10,000"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(2000)), "10,000 values"),
        ("a: &a [*a]\n", "10,000 values"),
        (f"a: &a {'x' * 30_000}\nb: &b [{'*a,' * 90}]\nc: [{'*b,' * 90}]\n", "10,000 values"),
    ],
    ids=["size", "depth", "aliases", "merges", "chain", "cycle", "long text"],
)
def test_a_config_past_a_limit_is_refused(config, limit):
    assert limit in refusal("launch s.py", config)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("launch --num_proceses 2 s.py", "Did you mean --num_processes?"),
        ("launch -num_processes 2 s.py", "Did you mean --num_processes?"),
        ("accelerate --nnodes 2 s.py", "has no flag '--nnodes'"),
        ("torchrun --n 2 s.py", "has no flag '--n'"),
        ("launch --main_process_ip --main_process_port 1 s.py", "--main_process_ip has no value"),
        ("launch --config_file confg.yaml s.py", "the config file confg.yaml does not exist"),
        ("launch --config_file . s.py", "Is a directory"),
        ("launch ss.py", "Did you mean s.py?"),
        ("launch --cpu", "was given no script"),
        ("torchrun --no_python s.py", "cannot be run"),
        ("torchrun --nnodes 2 --rdzv_endpoint :29500 s.py", "names no host"),
        ("torchrun --rdzv_backend c10 s.py", "Did you mean c10d?"),
        ("torchrun --rdzv_backend etcd s.py", "rankcall watch"),
        ("torchrun --numa-binding node s.py", "--numa-binding is not supported"),
        ("torchrun --nproc_per_node gpu s.py", "shows no such device"),
        ("torchrun --nproc_per_node 0 s.py", "the nearest is 1"),
        ("torchrun --tee 4 s.py", "names no streams"),
        ("torchrun --signals_to_handle SIGTREM s.py", "Did you mean SIGTERM?"),
        ("deepspeed --autotuning run s.py", "rankcall watch"),
        ("launch --tpu s.py", "rankcall watch"),
        ("launch --join_timeout soon s.py", "90s, 10m or 2h"),
        ("launch --ignore env-tpyo s.py", "Did you mean env-typo?"),
        ("launch --python /no/python s.py", "not a program that can be run"),
        ("launch --cpu --num_processes 99999999 s.py", "limit of 4096"),
    ],
)
def test_a_bad_command_is_refused_with_a_fix(command, words):
    message = refusal(command)
    assert message.startswith("config-invalid") and words in message, message


@pytest.mark.fires("config-conflict")
@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("launch --cpu --multi_gpu s.py", "--multi_gpu and --cpu"),
        ("launch --use_fsdp --use_deepspeed s.py", "--use_fsdp and --use_deepspeed"),
        ("torchrun -m --no-python s.py", "-m and --no-python"),
        ("launch --nnodes 2 --num_machines 3 s.py", "two names for one setting"),
        ("launch --nproc_per_node 2 --num_processes 3 s.py", "--num_processes is 3"),
        ("launch --cpu --num_machines 3 --num_processes 2 s.py", "fewer than the number of nodes"),
        ("launch --cpu --num_machines 2 s.py", "no main address"),
        ("torchrun --nnodes 2 --node_rank 2 s.py", "from 0 to 1"),
        ("torchrun --nnodes 2 --master_port 0 s.py", "the other nodes cannot know"),
        ("torchrun --nnodes 2 --standalone s.py", "--standalone is for one node"),
        ("deepspeed --num_nodes 2 s.py", "there is no hostfile"),
        ("deepspeed --num_gpus 2 --include localhost:0 s.py", "--include and --num_gpus"),
    ],
)
def test_settings_that_clash_are_both_named(command, words):
    message = refusal(command)
    assert message.startswith("config-conflict") and words in message, message


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (TWO_GPUS + "num_processes: 2\n", "'num_processes' in config.yaml:3 repeats line 2"),
        (
            TWO_GPUS + "dynamo_config:\n  dynamo_bakend: EAGER\n",
            "config.yaml:4 is unknown, and has no effect |  | Did you mean dynamo_backend?",
        ),
        (TWO_GPUS + "fp8_config:\n  fp8_format: E9\n", "fp8_format in config.yaml:4 is 'E9'"),
        (TWO_GPUS + "main_process_ip: /unused\n", "is a path"),
    ],
)
def test_what_accelerate_lets_through_is_a_warning(config, words):
    request = ask("accelerate s.py", config)
    assert request.shape.ranks.value == 2
    assert words in said(request.warnings) and not any(warning.is_error for warning in request.warnings)


CLEAN = "# Für zwei Knoten\ndistributed_type: MULTI_GPU\nnum_processes: 4\nnum_machines: 2\nmixed_precision: 'no'\n"
CLEAN += "main_process_ip: '2001:db8::1'\ngpu_ids: 0,1\n"


@pytest.mark.parametrize(
    "saved",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "latin-1")),
        CLEAN.replace("Für zwei Knoten", "两个节点").encode("gbk"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(" ", "\xa0"),
        CLEAN.replace("'no'", "no"),
        CLEAN.replace("'no'", "false"),
        CLEAN.replace(": 4", ': "4"'),
        CLEAN.replace("MULTI_GPU", "multi_gpu"),
        CLEAN.replace("0,1", "[0, 1]"),
        CLEAN.replace("2001:db8::1", "[2001:db8::1]"),
        CLEAN.replace("num_machines: 2", "<<: {num_machines: 2, num_processes: 9}"),
        CLEAN + "ipex_config: {ipex: false}\ntpu_env: []\nfsdp_config:\nmain_process_port: null\n",
        json.dumps(yaml.safe_load(CLEAN), indent="\t"),
        json.dumps(yaml.safe_load(CLEAN), separators=(",", ":")).encode("utf-16"),
    ],
    ids=lambda saved: "",
)
def test_a_config_as_people_save_it_is_an_ordinary_config(saved):
    request, clean = ask("launch s.py", saved), ask("launch s.py", CLEAN)
    assert shape(request) == (2, 0, 2, "2001:db8::1", 29500)
    assert (request.exports, request.warnings) == (clean.exports, [])


@pytest.mark.parametrize(("comment", "encoding"), [("🙂", "utf-8"), ("", "utf-8"), ("", "utf-16"), ("", "cp1252")])
def test_accents_in_a_value_are_read_as_they_were_typed(comment, encoding):
    config = f"# {comment}\ndistributed_type: DEEPSPEED\ndeepspeed_config:\n  offload_param_nvme_path: /müller/café\n"
    exports = ask("launch s.py", config.encode(encoding)).exports
    assert exports["ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_NVME_PATH"] == "/müller/café"


def test_a_bare_no_is_a_distributed_type():
    assert ask("launch s.py", "distributed_type: NO\n").protocol == "plain"


def test_a_secret_is_not_quoted_back():
    assert "hunter2hunter2" not in refusal("launch --hf_token=hunter2hunter2 s.py")
    assert "hunter2hunter2" not in refusal("launch s.py", "a: b\n  password: hunter2hunter2\n")


@pytest.mark.parametrize(
    ("command", "folder"),
    [
        ("--nonsense 1 --cpu --run-dir=here s.py", "here"),
        ("--unknown_switch --num_processes x --run_dir here", "here"),
        ("--cpu s.py --run_dir the-scripts", "inherited"),
        ("--run_dir", "inherited"),
    ],
)
def test_a_refused_command_still_has_its_run_folder(command, folder):
    assert peek_run_dir(command.split(), {"RANKCALL_RUN_DIR": "inherited"}) == folder


def test_own_settings_come_from_flags_and_then_from_variables():
    argv = shlex.split("--hang-timeout 10m --ignore env-typo --ignore link_slow -- torchrun --no_probe")
    variables = {"RANKCALL_HANG_TIMEOUT": "1", "RANKCALL_JOIN_TIMEOUT": "1.5h", "RANKCALL_NO_PROBE": "0"}
    options, rest = read_options(argv, variables, "rankcall watch")
    assert (options.policy.hang_timeout, options.join_timeout, options.no_probe) == (600, 5400, False)
    assert (options.policy.ignore, rest) == ({Code.ENV_TYPO, Code.LINK_SLOW}, ["torchrun", "--no_probe"])


@pytest.mark.parametrize("dialect", dialects.GROUPS)
def test_help_lists_the_flags(dialect, capsys):
    with pytest.raises(SystemExit) as caught:
        ask(f"{dialect} --help")
    assert caught.value.code == 0 and "--join_timeout" in capsys.readouterr().out


VALUES = st.sampled_from(
    [
        "0",
        "1",
        "2",
        "3",
        "-1",
        "1:2",
        "a",
        "a,b",
        "a:0",
        "auto",
        "true",
        "c10d",
        "standard",
        "nossh",
        "fp8",
        "hosts",
        "1e99",
        "[",
        "::",
        "\x00",
        "�",
    ]
) | st.just("")
SCHEDULERS = [
    {},
    {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "n[1-2]"},
    {"SLURM_JOB_ID": "1", "SLURM_STEP_NODELIST": "n[1-2]", "SLURM_STEP_NUM_TASKS": "4"},
    {"PET_NNODES": "1:2"},
    {"PET_NNODES": "2", "PET_NODE_RANK": "1"},
    {"JOB_COMPLETION_INDEX": "1"},
]
SHAPING = {"Accelerate", "Accelerate and torchrun", "torchrun", "DeepSpeed", "rankcall launch only"}


@settings(SEEDED, max_examples=600)
@given(st.data())
def test_any_command_gives_a_request_or_a_refusal(data):
    Path("hosts").write_text("a slots=2\nb slots=1\n")
    dialect = data.draw(st.sampled_from(list(dialects.GROUPS)))
    groups = dialects.GROUPS[dialect]
    flags = [flag for title in sorted(SHAPING & groups.keys()) for flag in groups[title] if not flag.refused]
    argv = []
    for flag in data.draw(st.lists(st.sampled_from(flags), max_size=4)):
        argv += [f"--{flag.name}", data.draw(VALUES)] if flag.parse else [f"--{flag.name}"]
    try:
        request = read_request(dialect, [*argv, "s.py"], {"HOME": "."} | data.draw(st.sampled_from(SCHEDULERS)), len)
    except Refusal as refused:
        assert refused.status == 2 and refused.finding.fix
    else:
        nodes, node_rank, ranks, _, _ = shape(request)
        assert ranks >= 1 and (node_rank or 0) < nodes


@settings(SEEDED, max_examples=300)
@given(st.integers(0, 400), st.integers(0, 20), st.text(":{}[]&*!|>'\"#-?<, \n\tax1", max_size=6))
def test_any_damage_to_a_config_gives_a_request_or_a_refusal(start, length, text):
    config = (CASES / "the-test-that-lied/deepspeed.yaml").read_text()
    try:
        assert ask("launch s.py", config[:start] + text + config[start + length :]).shape.ranks.value >= 1
    except Refusal as refused:
        assert refused.status == 2 and "config.yaml" in said([refused.finding])
