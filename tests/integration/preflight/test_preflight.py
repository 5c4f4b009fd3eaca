"""`rankcall check` and preflight, with real launchers on real sockets."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import DATA
from support.fake_nvml import fake_nvml
from support.lab.cluster import ip
from support.lab.scenarios import PUBLIC, forward_public_address, open_only_main_port
from support.launching import is_alive, until
from support.on_hosts import PORT, add_network, failed, firewall, passed, run

CASES = DATA / "cases"
SHOW = "import os; print('interface', os.environ.get('GLOO_SOCKET_IFNAME'))"
SLOW_COLLECTIVE = """\
import subprocess, torch, torch.distributed as dist
subprocess.run("tc qdisc add dev eth0 root tbf rate 8mbit burst 64k latency 1s".split(), check=True)
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(2_000_000))  # 8 MB each way, so at least 8 s.
dist.destroy_process_group()
"""


def check(network, flags="--cpu", **options):
    return run(network, "check", flags, **options)


def launch(network, script, flags="--cpu", arguments="", **options):
    for host in network.hosts:
        (host.home / "job.py").write_text(script)
    return run(network, "launch", f"{flags} job.py {arguments}", **options)


def jumbo(host):
    host.ip("link set eth0 mtu 9000")
    host.ip("link set eth0 gso_max_segs 1")  # Oversize packets would otherwise cross a veth unsplit.


@pytest.mark.netns
class TestPaths:
    @pytest.mark.spares("wrong-interface", "data-path-blocked", "mtu-mismatch")
    def test_healthy_hosts_pass_with_jumbo_frames_on_one_and_an_unused_bridge(self, hosts):
        network = hosts(3)
        jumbo(network.hosts[1])
        network.hosts[2].ip("link add docker0 up type bridge")
        network.hosts[2].ip("address add 203.0.113.129/25 dev docker0")
        nodes = check(network)
        assert not passed(nodes).report["findings"]
        for node in nodes:
            assert node.results("Gloo path") == ["passed"] * 3 and node.results("NCCL path") == ["not checked"] * 3
            assert "reached from 2 of 2 other nodes" in node.output

    @pytest.mark.fires("data-path-blocked")
    @pytest.mark.parametrize("action", ["drop", "reject with tcp reset", "reject"])
    def test_one_firewalled_node_of_three_is_named_with_its_rule(self, hosts, action):
        network = hosts(3)
        firewall(network.hosts[1], action)
        nodes = check(network)
        cause = failed(nodes, "data-path-blocked")
        assert cause["nodes"] == ["node1"] and nodes[2].results("Gloo path") == ["passed", "failed", "passed"]
        assert "-s 198.51.100.10,198.51.100.12 -d 198.51.100.11 --dport 32768:60999 -j ACCEPT" in cause["fix"]

    def test_node_that_may_not_dial_out_is_blamed_and_not_its_peers(self, hosts):
        network = hosts(3)
        rule = f"tcp dport != {PORT} tcp flags & (syn | ack) == syn reject with tcp reset"
        network.hosts[2].nft(f"table inet out {{\nchain out {{\ntype filter hook output priority 0\n{rule}\n}}\n}}")
        assert failed(check(network), "data-path-blocked")["nodes"] == ["node2"]

    def test_firewall_against_the_way_that_gloo_does_not_dial_is_a_warning_and_the_job_trains(self, hosts):
        network = hosts(2)
        firewall(network.hosts[1])
        script = "import torch.distributed as d; d.init_process_group('gloo'); d.barrier(); d.destroy_process_group()"
        [warning] = passed(launch(network, script)).found("data-path-blocked")
        assert warning["summary"].endswith("from node0 to node1") and not warning["paths"]

    @pytest.mark.fires("mtu-mismatch")
    def test_lost_jumbo_frames_come_with_a_size_that_works(self, hosts):
        network = hosts(3)
        for node, host in enumerate(network.hosts):
            jumbo(host)
            network.set_port(node, "mtu 1500" if node == 1 else "mtu 9000")
        cause = failed(check(network), "mtu-mismatch")
        assert cause["nodes"] == ["node1"] and "`ip link set eth0 mtu 1500`" in cause["fix"]

    @pytest.mark.slow
    def test_lost_jumbo_frames_stop_no_job_on_hosts_that_search_for_a_size_themselves(self, hosts):
        network = hosts(2)
        for host in network.hosts:
            jumbo(host)
            assert host.start(["sh", "-c", "echo 1 > /proc/sys/net/ipv4/tcp_mtu_probing"], "sysctl.log").wait() == 0
        [warning] = passed(launch(network, SLOW_COLLECTIVE)).found("mtu-mismatch")
        assert "tcp_mtu_probing" in str(warning["evidence"]) and not warning["paths"]

    @pytest.mark.slow
    def test_firewall_that_opens_after_preflight_does_not_stop_a_slow_collective(self, hosts):
        """As a pod's network policy does, which is applied some seconds after the pod has started."""
        network = hosts(2)
        for host in network.hosts:
            firewall(host)
        script = f"import os; os.system('nft flush ruleset')\n{SLOW_COLLECTIVE}"
        assert passed(launch(network, script)).found("data-path-blocked")

    @pytest.mark.fires("data-corrupted")
    def test_path_that_alters_large_packets(self, hosts):
        network = hosts(2)
        network.hosts[1].filter_input("meta l4proto tcp meta length > 1000 @th,320,32 set 0x55555555")
        assert failed(check(network), "data-corrupted")["summary"].endswith("from node0 to node1")

    def test_only_the_node_whose_default_is_broken_is_repaired(self, hosts):
        network = hosts(2)
        network.hosts[1].names = {}
        nodes = launch(network, SHOW)
        [note] = passed(nodes).found("wrong-interface")
        assert (note["severity"], note["nodes"]) == ("note", ["node1"])
        assert "interface None" in nodes[0].output and "interface eth0" in nodes[1].output

    def test_firewalled_default_gives_way_to_a_verified_network(self, hosts):
        network = hosts(2)
        add_network(network)
        for host in network.hosts:
            firewall(host, "reject with tcp reset", "iif eth0")
        assert all("interface eth1" in node.output for node in launch(network, SHOW))

    @pytest.mark.fires("wrong-interface")
    @pytest.mark.parametrize("name", ["lo", "eth7"])
    def test_users_own_choice_is_never_replaced(self, hosts, name):
        network = hosts(2)
        nodes = launch(network, SHOW, each={1: {"GLOO_SOCKET_IFNAME": name}})
        [warning] = passed(nodes).found("wrong-interface")
        assert (warning["nodes"], warning["fix"]) == (["node1"], "On node1: export GLOO_SOCKET_IFNAME=eth0")
        assert f"interface {name}" in nodes[1].output

    def test_nccl_is_repaired_unless_nccl_conf_chose(self, hosts, tmp_path):
        network, gpus = hosts(2), fake_nvml(tmp_path, 1)
        for host in network.hosts:
            host.ip("link add ib0 type veth peer name unplugged")
            host.ip("address add 203.0.113.1/25 dev ib0")
            host.ip("link set ib0 up")
            host.ip("link set unplugged up")
        [note] = passed(check(network, "--multi_gpu", env=gpus)).found("wrong-interface")
        assert note["summary"].startswith("set NCCL_SOCKET_IFNAME==eth0 on node0 and node1")
        for host in network.hosts:
            (host.home / ".nccl.conf").write_text("NCCL_SOCKET_IFNAME=ib\n")
        assert "in nccl.conf" in str(failed(check(network, "--multi_gpu", env=gpus), "wrong-interface")["evidence"])

    def test_ipv6_works_and_a_mix_of_families_is_repaired(self, hosts):
        network = hosts(2)
        for n, host in enumerate(network.hosts):
            host.ip(f"address add 2001:db8::{n + 1}/64 dev eth0 nodad")
            host.names = {host.name: f"2001:db8::{n + 1}"}
        node = passed(check(network, address="2001:db8::1"))
        assert not node.report["findings"] and "2001:db8::2 (eth0); reached" in node.output
        network.hosts[0].names = {"node0": network.hosts[0].address}
        assert passed(check(network)).found("wrong-interface")[0]["nodes"] == ["node1"]

    @pytest.mark.fires("address-translated")
    def test_node_behind_a_translating_router_is_named(self, hosts):
        network = hosts(2)
        inner, router = network.hosts[1], f"-n {network.switch}"
        network.set_port(1, "nomaster")
        ip(f"{router} address add 198.51.100.1/24 dev fabric")
        ip(f"{router} address add 203.0.113.1/24 dev port1")
        rules = "table ip nat {\nchain out {\ntype nat hook postrouting priority 100\noif fabric masquerade\n}\n}"
        there = ["ip", "netns", "exec", network.switch]
        subprocess.run([*there, "nft", "-f", "-"], input=rules, text=True, check=True)
        subprocess.run([*there, "sh", "-c", "echo 1 > /proc/sys/net/ipv4/ip_forward"], check=True)
        inner.ip("address flush dev eth0")
        inner.ip("address add 203.0.113.2/24 dev eth0")
        inner.ip("route add default via 203.0.113.1")
        inner.names = {"node1": "203.0.113.2"}
        cause = failed(check(network), "address-translated")
        assert cause["nodes"] == ["node1"] and "as 198.51.100.1," in str(cause["evidence"])

    @pytest.mark.spares("address-translated")
    def test_forwarded_main_address_is_no_fault_and_does_not_hide_a_firewall(self, hosts):
        network = hosts(2)
        forward_public_address(network)
        assert not passed(check(network, address=PUBLIC)).report["findings"]
        open_only_main_port(network)
        nodes = check(network, address=PUBLIC)
        assert failed(nodes, "data-path-blocked") and not nodes[0].found("address-translated")


@pytest.mark.netns
class TestHosts:
    @pytest.mark.fires("version-mismatch", "env-mismatch", "env-typo", "shm-too-small")
    def test_risks_are_told_once_on_every_node_and_the_job_runs(self, hosts, tmp_path):
        network = hosts(3)
        network.hosts[1].shm = "64m"
        (tmp_path / "torch-2.4.0.dist-info").mkdir()
        (tmp_path / "torch-2.4.0.dist-info" / "METADATA").write_text("Name: torch\nVersion: 2.4.0\n")
        odd = {2: {"PYTHONPATH": str(tmp_path), "NCCL_ALGO": "Tree"}}
        nodes = launch(network, "pass", env={"NCC_DEBUG": "INFO"}, each=odd)
        passed(nodes)
        for node in nodes:
            assert {finding["code"]: finding["nodes"] for finding in node.report["findings"]} == {
                "env-typo": ["node0", "node1", "node2"],
                "shm-too-small": ["node1"],
                "version-mismatch": ["node2"],
                "env-mismatch": ["node2"],
            }
            assert node.output.count("warning[") == 4

    @pytest.mark.fires("gpu-idle")
    def test_stuck_in_prepare_is_told_that_half_its_gpus_idle(self, hosts, tmp_path):
        network = hosts(2)
        for n, host in enumerate(network.hosts):
            (host.home / "config.yaml").write_text((CASES / "stuck-in-prepare" / f"node{n}.yaml").read_text())
        node = passed(check(network, "--config_file config.yaml", env=fake_nvml(tmp_path, 2)))
        [note] = node.found("gpu-idle")
        assert "the total" in note["evidence"][0] and note["fix"].endswith("num_processes to 4.")
        assert node.results("NCCL path") == ["passed"] * 2


def test_too_few_gpus_fail_the_check(bench, tmp_path):
    job = bench.start("check --multi_gpu --num_processes 4", fake_nvml(tmp_path, 2))
    assert "4 ranks have only 2 GPUs" in job.fails("gpu-unavailable")["summary"]


def test_two_ports_hears_of_its_misspelt_variable_though_the_roll_call_never_ends(bench):
    bench.script("pass")
    assert "NCCL_DEBUG" in bench.node(0, env={"NCC_DEBUG": "INFO"}).finding("env-typo")["fix"]


def test_no_preflight_skips_it_all(bench):
    bench.script("pass")
    job = bench.start("launch --cpu --no_preflight job.py", {"NCC_DEBUG": "INFO"}).succeeds()
    assert not job.codes and not job.report["checks"]


@pytest.mark.fires("code-mismatch")
def test_differing_argument_is_named_without_its_value_and_secrets_may_differ(bench):
    bench.script("pass")
    nodes = [bench.node(n, script=f"job.py --lr 0.12345{n} --hf_token secret-{n} --node_rank {n}") for n in (0, 1)]
    for node in nodes:
        assert node.succeeds().finding("code-mismatch")["evidence"][-1] == "They differ in --lr."
        assert "0.12345" not in node.stderr


def test_large_job_dials_a_few_peers_and_folds_its_rows(bench):
    bench.script("pass")
    nodes = [bench.node(n, "--ignore stale-state", nodes=10) for n in range(10)]
    for node in nodes:
        rows = node.succeeds().report["checks"]
        assert not node.codes and len(rows) < 30
        [path] = [row for row in rows if row["name"] == "Gloo path"]
        assert path["node"].endswith("8 more") and path["detail"].endswith("reached from 5 of 9 other nodes")


@pytest.mark.fires("stale-state")
def test_lock_and_orphaned_rank_are_reported_and_left_alone(bench, tmp_path):
    lock = tmp_path / "extensions" / "cpu_adam" / "lock"
    lock.parent.mkdir(parents=True)
    env, rank = {"TORCH_EXTENSIONS_DIR": str(lock.parent.parent)}, {"LOCAL_RANK": "0", "WORLD_SIZE": "2"}
    sleeper = [sys.executable, "-c", "import time, torch; time.sleep(300)"]
    with lock.open("w"):
        living = subprocess.Popen(sleeper, env=rank)
        try:
            told = str(bench.start("check --cpu", env).succeeds().report["findings"])
        finally:
            living.kill()
            living.wait()
    assert str(lock) not in told and f"{living.pid} (" not in told
    os.utime(lock, (0, 0))
    orphan, upload = (
        int(subprocess.check_output(["/bin/sh", "-c", '"$@" >/dev/null & echo $!', "sh", *command], env=rank))
        for command in (sleeper, ["/bin/sleep", "300"])
    )
    try:
        until(lambda: "libtorch" in Path(f"/proc/{orphan}/maps").read_text())
        told = str(bench.start("check --cpu", env).succeeds().report["findings"])
        assert f"rm {lock}" in told and f"{orphan} (" in told and f"{upload} (" not in told
        assert lock.exists() and is_alive(orphan)
    finally:
        os.kill(upload, signal.SIGKILL)
        os.kill(orphan, signal.SIGKILL)
