"""Runs one `rankcall` command on every host of a test cluster, and builds faults and second networks for it."""

import contextlib
import json
from dataclasses import dataclass

from support.lab.cluster import ip

PORT = 29610


@dataclass
class Node:
    status: int
    output: str
    report: dict
    measurements: dict | None

    def found(self, code):
        return [finding for finding in self.report["findings"] if finding["code"] == code]

    def results(self, check):
        return [row["result"] for row in self.report["checks"] if row["name"] == check]


def run(network, command, flags="", env=None, ranks=1, address=None, each=None):
    """`flags` and `env` go to every node; `each` gives more variables by node."""
    hosts, launchers = network.hosts, []
    with contextlib.ExitStack() as undo:
        for node, host in enumerate(hosts):
            shape = f"--num_machines {len(hosts)} --machine_rank {node} --num_processes {ranks * len(hosts)}"
            shape += f" --main_process_ip {address or hosts[0].address} --main_process_port {PORT}"
            shape = "" if "--config_file" in flags else shape
            own = {"RANKCALL_RUN_DIR": str(host.home / "run"), **(env or {}), **(each or {}).get(node, {})}
            launchers.append(host.start(["rankcall", *f"{command} {shape} {flags}".split()], "launcher.log", own))
            undo.callback(launchers[-1].kill)
        statuses = [launcher.wait(400) for launcher in launchers]
    return [_node(host.home, status) for host, status in zip(hosts, statuses, strict=True)]


def _node(home, status):
    report, measured = home / "run" / "report.json", home / "run" / "measurements.json"
    measurements = json.loads(measured.read_text()) if measured.exists() else None
    return Node(status, (home / "launcher.log").read_text(), json.loads(report.read_text()), measurements)


def passed(nodes):
    assert [node.status for node in nodes] == [0] * len(nodes), nodes[0].output
    return nodes[0]


def failed(nodes, code):
    """The cause, which must be the same on every node."""
    for node in nodes:
        assert (node.status, node.report["outcome"]) == (1, "failed"), node.output
        assert node.report["findings"][0]["code"] == code, node.output
        assert node.report["findings"][0]["nodes"] == nodes[0].report["findings"][0]["nodes"]
    return nodes[0].report["findings"][0]


def add_network(network):
    """Gives each host an eth1 on a second switch, at 203.0.113.10 and up."""
    ip(f"-n {network.switch} link add second up type bridge")
    for n, host in enumerate(network.hosts):
        ip(f"-n {network.switch} link add other{n} type veth peer name eth1 netns {host.namespace}")
        ip(f"-n {network.switch} link set other{n} master second up")
        host.ip(f"address add 203.0.113.{10 + n}/25 dev eth1")
        host.ip("link set eth1 up")


def firewall(host, action="drop", match=""):
    """Lets only the main port in."""
    host.filter_input(f"tcp dport {PORT} accept", f"{match} tcp flags & (syn | ack) == syn {action}")
