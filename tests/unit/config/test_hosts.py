"""Hostfiles, --hosts and what is forwarded."""

from pathlib import Path

import pytest

from rankcall.config.sources.ssh_assignment import Assignment
from rankcall.model.request import Host
from rankcall.model.setting import Setting

from support.asking import TWO_GPUS, ask, refusal, said, shape


def hosts(request):
    return [(host.name, host.ranks and host.ranks.value, list(host.devices)) for host in request.start.hosts]


@pytest.fixture(autouse=True)
def hostfile(workplace):
    Path("hosts").write_text("a slots=4  # the main one\n\n# b is new\nme@b\tslots=2\nspare slots=0\n")


def test_a_hostfile_is_started_over_ssh_in_its_own_order():
    assert hosts(ask("deepspeed -H hosts s.py")) == [("a", 4, []), ("me@b", 2, [])]
    assert hosts(ask("deepspeed -H hosts -e a:1,2 s.py")) == [("a", 2, [0, 3]), ("me@b", 2, [])]
    assert hosts(ask("launch --hostfile hosts --num_processes 2 s.py")) == [("a", 1, []), ("me@b", 1, [])]


def test_one_host_runs_here_unless_ssh_is_forced():
    assert ask("deepspeed -H hosts --num_nodes 1 s.py").start is None
    assert hosts(ask("deepspeed -H hosts --num_nodes 1 --force_multi s.py")) == [("a", 4, [])]


def test_a_configs_address_does_not_apply_to_hosts_that_a_flag_names():
    request = ask("launch --hosts x,y,z s.py", TWO_GPUS + "main_process_ip: old\n")
    assert (request.start.main_address, shape(request)[:3]) == (None, (3, 0, 2))


def test_the_starting_host_needs_neither_gpus_nor_the_script():
    assert ask("launch --hosts x,y --nproc_per_node gpu elsewhere.py", gpus=0).warnings == []


def test_an_assigned_host_needs_no_config_file_and_counts_its_own_gpus():
    assignment = Assignment(
        host=Host("y"),
        node_rank=1,
        nodes=Setting(2),
        main_address=Setting("x"),
        main_port=Setting(5),
        config=("gone.yaml", "distributed_type: FSDP\n"),
    )
    request = ask("launch --hosts x,y --config_file gone.yaml s.py", gpus=3, **assignment.as_variable())
    assert (shape(request), request.start, request.exports["ACCELERATE_USE_FSDP"]) == ((2, 1, 3, "x", 5), None, "true")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a\n", "hosts:1 is 'a'"),
        ("a slots=x\n", "slots in hosts:1"),
        ("a slots=1\na slots=1\n", "hosts:2 names a again, after line 1"),
        ("-oProxyCommand=x slots=1\n", "is not a host name"),
        ("# nothing\n", "names no host"),
        ("a slots=999999999\n", "the nearest is 4096"),
        ("".join(f"n{n} slots=1\n" for n in range(100_001)), "more than 100,000 hosts"),
        ("#" * 5_000_000, "limit of 4,096 KiB"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_hostfile_is_refused_with_its_line(text, words):
    Path("hosts").write_text(text)
    assert words in refusal("deepspeed -H hosts s.py")


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("deepspeed -H hosts -i aa", "Did you mean a?"),
        ("deepspeed -H hosts -i a:4", "the nearest is 3"),
        ("deepspeed -H hosts -i a -e a", "rule each other out"),
        ("deepspeed -H hosts --num_nodes 3", "gives 2 hosts"),
        ("deepspeed -H hosts --no_ssh", "no node rank is given"),
        ("deepspeed -H hosts --launcher openmpi", "rankcall watch"),
        ("launch --hosts a,a", "names a host twice"),
        ("launch --hosts a,-oProxyCommand=x", "is not a host name"),
        ("launch --hostfile absent", "does not exist"),
    ],
)
def test_a_choice_of_hosts_that_cannot_work_is_explained(command, words):
    assert words in refusal(f"{command} s.py")


def test_deepspeed_env_is_read_from_home_and_then_from_here():
    Path("home").mkdir()
    Path("home/.deepspeed_env").write_text("A=home\nB=home\n")
    Path(".deepspeed_env").write_bytes('# note\r\n\r\nexport B="x=1 y"\r\nhunter2\r\nPOD_IP=1\r\n'.encode("utf-8-sig"))
    request = ask("deepspeed -H hosts s.py", NCCL_DEBUG="INFO", NCCL_HOSTID="a", SHELL="sh")
    assert request.start.variables == {"NCCL_DEBUG": "INFO", "A": "home", "B": "x=1 y"}
    warnings = said(request.warnings)
    assert ".deepspeed_env:4 is not NAME=VALUE" in warnings and "POD_IP" in warnings and "hunter2" not in warnings


def test_a_per_host_variable_travels_only_when_named_exactly():
    environ = {"CUDA_VISIBLE_DEVICES": "1", "CUDA_HOME": "/cuda"}
    assert ask("launch --hosts a,b --forward_env 'CUDA_*' s.py", **environ).start.variables == {"CUDA_HOME": "/cuda"}
    named = ask("launch --hosts a,b --forward_env CUDA_VISIBLE_DEVICES s.py", **environ)
    assert named.start.variables == {"CUDA_VISIBLE_DEVICES": "1"}
