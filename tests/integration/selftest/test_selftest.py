"""`rankcall test` with real ranks: on healthy hosts, on broken links, and with ranks that die or hang."""

import json
import os
import pty
import subprocess
import sys

import pytest

from rankcall.selftest.stages import TRANSFERS

from support import DATA
from support.on_hosts import add_network, failed, firewall, passed, run

CASES = DATA / "cases" / "the-test-that-lied"

# Stands for the ranks' Python, and does something to rank 1 as it begins a stage.
SABOTEUR = """#!{python}
import os, runpy, signal, sys, time
if not sys.argv[1].endswith("selftest"):
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
write = os.write
def watching(descriptor, data):
    count = write(descriptor, data)
    if os.environ["RANK"] == "1" and data.startswith(b'{{"stage": "{stage}", "at"'):
        {act}
    return count
os.write = watching
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def stages(job):
    measured = json.loads((job.run_dir / "measurements.json").read_text())
    return {stage["name"]: stage for stage in measured["stages"]}


def sabotaged(bench, stage, act, flags=""):
    python = bench.folder / "python"
    python.write_text(SABOTEUR.format(python=sys.executable, stage=stage, act=act))
    python.chmod(0o755)
    job = bench.start(f"test --cpu --num_processes 2 --python {python} {flags}")
    assert job.wait() == 1, job.stderr
    assert "test FAILED" in job.stdout and "test passed" not in job.stdout
    return job


@pytest.mark.spares("data-corrupted", "link-slow")
def test_cpu_config_of_the_test_that_lied_passes_on_four_ranks_and_shows_progress(bench):
    terminal, ours = pty.openpty()
    job = bench.start(f"accelerate test --config_file {CASES / 'cpu.yaml'}", stderr=ours)
    job.succeeds()
    os.close(ours)
    assert b"] 0/16 start" in os.read(terminal, 1 << 16)
    assert job.stdout.endswith("test passed: 4 ranks, 1 node, no GPU (gloo)\n")
    assert [stage["result"] for stage in stages(job).values()] == ["passed"] * 16
    measured = json.loads((job.run_dir / "measurements.json").read_text())
    assert len(measured["pairs"]) == 12
    for point in measured["sweep"]:
        assert point["bus_bandwidth"] == pytest.approx(point["bytes"] / point["seconds"] * 1.5)


def test_gpu_config_without_a_gpu_says_why_not_and_counts_nothing(bench):
    job = bench.start(f"test --config_file {CASES / 'docker.yaml'} --num_processes 2", {"CUDA_VISIBLE_DEVICES": ""})
    job.fails("gpu-unavailable")
    assert "test FAILED: 0 ranks" in job.stdout


def test_stages_that_do_not_apply_are_skipped_with_the_reason(bench):
    job = bench.start("test --cpu --num_processes 1 --mixed_precision fp16").succeeds()
    skipped = {name: stage["reason"] for name, stage in stages(job).items() if stage["result"] == "skipped"}
    assert skipped.pop("training") == "fp16 needs a GPU"
    assert skipped == dict.fromkeys(["send/recv", "sweep", "links"], "there is only one rank")


def test_rank_that_is_killed_is_named(bench):
    job = sabotaged(bench, "all_gather", "os.kill(os.getpid(), signal.SIGKILL)")
    assert (job.cause["code"], job.cause["ranks"]) == ("rank-killed", [1])
    assert [stages(job)[name]["result"] for name in ("all_gather", "training")] == ["failed", "skipped"]


def test_rank_that_hangs_ends_the_test_at_the_deadline(bench):
    job = sabotaged(bench, "sweep", "time.sleep(1000)", "--hang_timeout 8 --ignore stale-state")
    assert (job.cause["code"], job.cause["ranks"]) == ("rank-stuck", [1])
    assert job.codes == ["rank-stuck"]


@pytest.mark.slow
@pytest.mark.parametrize("stage", [*TRANSFERS, "training", "finish"])
def test_rank_that_leaves_with_status_0_at_any_stage_is_no_success(bench, stage):
    assert stages(sabotaged(bench, stage, "os._exit(0)"))[stage]["result"] == "failed"


@pytest.mark.slow
def test_frozen_rank_ends_the_test_with_no_timeout_given(bench):
    job = sabotaged(bench, "scatter", "os.kill(os.getpid(), signal.SIGSTOP)")
    assert (job.cause["code"], job.cause["ranks"]) == ("rank-frozen", [1])


@pytest.mark.slow
def test_training_that_learns_something_else_fails(bench):
    job = sabotaged(bench, "training", "sys.modules['_rankcall_selftest.training'].LOSS_SCALE = 512.0")
    assert "differs from what one process learns" in stages(job)["training"]["reason"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--cpu --mixed_precision bf16", "DDP in bf16"),
        (f"--config_file {CASES / 'deepspeed.yaml'} --mixed_precision bf16", "DeepSpeed in bf16"),
        ("--use_deepspeed --zero_stage 3", "DeepSpeed in fp32"),  # It clips gradients, though nothing says so.
    ],
)
def test_training_takes_the_configs_strategy_and_precision(bench, flags, words):
    assert words in stages(bench.start(f"test --num_processes 2 {flags}").succeeds())["training"]["reason"]


@pytest.mark.slow
def test_training_with_fsdp_on_cpu(bench):
    job = bench.start("test --cpu --num_processes 2", {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"})
    assert "FSDP in fp32" in stages(job.succeeds())["training"]["reason"]


@pytest.mark.gpu
def test_every_gpu_is_tested_over_nccl(bench):
    import torch

    count = torch.cuda.device_count()
    job = bench.start(f"test --num_processes {count} --mixed_precision fp16").succeeds()
    assert f"{count} GPU" in job.stdout and "(nccl)" in job.stdout


@pytest.mark.netns
def test_blocked_path_names_the_host(hosts):
    network = hosts(2)
    firewall(network.hosts[0])
    assert failed(run(network, "test", "--cpu"), "data-path-blocked")["nodes"] == ["node0"]


@pytest.mark.slow
@pytest.mark.netns
def test_blocked_pair_is_found_without_preflight(hosts):
    network = hosts(3)
    firewall(network.hosts[1], match=f"ip saddr {network.hosts[2].address}")
    assert failed(run(network, "test", "--cpu --no_preflight"), "data-path-blocked")["nodes"] == ["node1", "node2"]


@pytest.mark.slow
@pytest.mark.netns
def test_healthy_hosts_pass(hosts):
    node = passed(run(hosts(3), "test", "--cpu"))
    assert "test passed: 3 ranks, 3 nodes" in node.output and not node.report["findings"]


@pytest.mark.netns
@pytest.mark.fires("link-slow")
def test_throttled_link_is_named_with_the_interface_that_works(hosts):
    network = hosts(2)
    add_network(network)
    shaper = "qdisc add dev eth0 root tbf rate 40mbit burst 64k latency 100ms"
    subprocess.run(["tc", "-n", network.hosts[1].namespace, *shaper.split()], check=True)
    cause = failed(run(network, "test", "--cpu"), "link-slow")
    assert cause["summary"] == "the link is slow from node1 to node0"
    assert "With GLOO_SOCKET_IFNAME=eth1 the test passes" in cause["fix"]


@pytest.mark.slow
@pytest.mark.netns
def test_host_that_drops_what_exceeds_a_rate_is_named(hosts):
    network = hosts(3)
    network.hosts[2].filter_input("limit rate over 2 mbytes/second drop")
    assert failed(run(network, "test", "--cpu"), "link-slow")["nodes"] == ["node2"]


@pytest.mark.netns
@pytest.mark.fires("data-corrupted")
def test_altered_payloads_name_the_host(hosts):
    network = hosts(3)
    network.hosts[2].filter_input("meta l4proto tcp meta length > 1400 @th,8000,8 set 0x55")
    nodes = run(network, "test", "--cpu")
    assert failed(nodes, "data-corrupted")["nodes"] == ["node2"]
    bad = {(pair["source"], pair["target"]) for pair in nodes[1].measurements["pairs"] if pair["result"] != "passed"}
    assert bad == {(0, 2), (1, 2)}
