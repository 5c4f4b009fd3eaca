"""The roll call between real hosts, however the main node is addressed."""

import pytest

from support import DATA
from support.lab import scenarios
from support.launching import read_report, until

pytestmark = pytest.mark.netns

CASE = DATA / "cases" / "two-ports"
ALL_REDUCE = """\
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(total := torch.ones(1))
print(f"sum {total.item()}\\n", end="")
"""


def start(host, command, script="", env=None):
    (host.home / "job.py").write_text(script)
    return host.start(["rankcall", *command.split(), "job.py"], "log", {"RANKCALL_RUN_DIR": "run", **(env or {})})


def start_pair(network, address, script="", flags=""):
    command = "torchrun --nnodes 2 --node_rank {} --master_addr {} {}"
    return [start(host, command.format(rank, address, flags), script) for rank, host in enumerate(network.hosts)]


def start_two_ports(network, script="", mended=False, **env):
    for host in network.hosts:
        config = (CASE / f"{host.name}.json").read_text()
        (host.home / f"{host.name}.json").write_text(config.replace("51731", "46585") if mended else config)
    command = "accelerate launch --cpu --config_file {}.json"
    return [start(host, command.format(host.name), script, {"NCC_DEBUG": "INFO", **env}) for host in network.hosts]


def log(host):
    return (host.home / "log").read_text()


def cause(host):
    return read_report(host.home / "run")["findings"][0]


def ends(launchers):
    return [launcher.wait(120) for launcher in launchers]


@pytest.mark.fires("port-mismatch")
def test_two_ports_case_quotes_both_files_on_both_nodes(hosts):
    network = hosts(2)
    scenarios.forward_public_address(network)
    assert ends(start_two_ports(network, RANKCALL_JOIN_TIMEOUT="8")) == [1, 1]
    for host in network.hosts:
        assert cause(host)["code"] == "port-mismatch"
        assert cause(host)["evidence"][:2] == [
            "node0: 46585 (main_process_port in node0.json:9)",
            "node1: 51731 (main_process_port in node1.json:9)",
        ]


def test_two_ports_case_behind_a_firewall_shows_each_side_its_own_port(hosts):
    network = hosts(2)
    scenarios.enter_cloud(network)
    network.hosts[0].nft("insert rule inet lab input tcp dport 46585 accept")
    launchers = start_two_ports(network)
    for host, port in zip(network.hosts, [46585, 51731], strict=True):
        until(lambda host=host, port=port: f"port {port} (main_process_port in {host.name}.json:9)" in log(host))
        assert "compare" in log(host).lower()
    assert [launcher.poll() for launcher in launchers] == [None, None]


@pytest.mark.spares("main-address-not-local")
def test_two_ports_case_trains_once_the_ports_are_equal(hosts):
    network = hosts(2)
    scenarios.forward_public_address(network)
    assert ends(start_two_ports(network, ALL_REDUCE, mended=True)) == [0, 0]
    for host in network.hosts:
        assert (log(host).count("sum 4.0"), "warning[env-typo]" in log(host)) == (2, True)
        assert "main-address-not-local" not in log(host)


def test_forwarded_address_that_cannot_be_dialled_from_inside_still_trains(hosts):
    network = hosts(2)
    scenarios.forward_public_address(network)
    network.hosts[0].nft("delete table ip cloud")
    assert ends(start_pair(network, scenarios.PUBLIC, ALL_REDUCE)) == [0, 0]
    assert "sum 2.0" in log(network.hosts[0])


def test_c10d_finds_the_main_node_behind_a_forwarded_address(hosts):
    network = hosts(2)
    scenarios.forward_public_address(network)
    command = f"torchrun --nnodes 2 --rdzv_backend c10d --rdzv_endpoint {scenarios.PUBLIC}"
    assert ends([start(host, command) for host in network.hosts]) == [0, 0]
    assert "this is node 0" in log(network.hosts[0])


def test_hosts_with_only_ipv6_train(hosts):
    network = hosts(2)
    for number, host in enumerate(network.hosts):
        host.ip("address flush dev eth0 scope global")
        host.ip(f"address add 2001:db8::1{number}/64 dev eth0 nodad")
        host.names = {f"node{n}": f"2001:db8::1{n}" for n in range(2)}
    assert ends(start_pair(network, "[2001:db8::10]", ALL_REDUCE)) == [0, 0]
    assert "sum 2.0" in log(network.hosts[1])


@pytest.mark.fires("name-unresolvable")
def test_unknown_name_is_an_error_only_at_the_join_timeout(hosts):
    network = hosts(2)
    assert ends(start_pair(network, "head.invalid", flags="--join_timeout 5")) == [1, 1]
    for host in network.hosts:
        assert cause(host)["code"] == "name-unresolvable"
        assert "warning[name-unresolvable]" in log(host)


@pytest.mark.fires("main-address-not-local")
def test_mistyped_address_is_shown_beside_the_main_nodes_own(hosts):
    network = hosts(2)
    assert ends(start_pair(network, "198.51.100.99", flags="--join_timeout 4")) == [1, 1]
    main, worker = map(cause, network.hosts)
    assert (main["code"], worker["code"]) == ("main-address-not-local", "main-unreachable")
    assert "Its own addresses: 198.51.100.10." in main["evidence"]


def test_two_jobs_on_the_same_hosts_never_mix(hosts):
    network, launchers = hosts(2), {}
    for rank, job, port in [(0, "a", 1111), (1, "b", 2222), (0, "b", 2222), (1, "a", 1111)]:
        host = network.hosts[rank]
        (host.home / "job.py").write_text("import os; print('port', os.environ['MASTER_PORT'])")
        flags = f"--nnodes 2 --node_rank {rank} --master_addr node0 --master_port {port} job.py"
        launchers[host.home / job, port] = host.start(["rankcall", "torchrun", *flags.split()], job)
    assert ends(launchers.values()) == [0] * 4
    assert all(f"port {port}\n" in path.read_text() for path, port in launchers)
