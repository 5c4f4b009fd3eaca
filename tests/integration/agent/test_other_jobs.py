"""Jobs that share hosts with other people's, each host a network namespace."""

import time

import pytest

from support.launching import read_report, until
from support.written import contents

pytestmark = pytest.mark.netns

PRIVATE = (
    "import os, time\nif os.environ['RANK'] == '0':\n    raise ValueError('the unpublished idea')\ntime.sleep(600)\n"
)


class Node:
    def __init__(self, host, name, node_rank, *, nodes=2, port=1111, command="job.py", script="", env=None):
        self.folder, self.log = host.home / f"run-{name}", host.home / name
        (host.home / command.split()[0]).write_text(script)
        flags = f"--nnodes {nodes} --node_rank {node_rank} --master_addr node0 --master_port {port} {command}"
        env = {"RANKCALL_RUN_DIR": self.folder.name, **(env or {})}
        self.process = host.start(["rankcall", "torchrun", *flags.split()], name, env)

    def wait(self):
        return self.process.wait(120)

    def finding(self, code):
        return until(lambda: next((f for f in read_report(self.folder)["findings"] if f["code"] == code), None))

    def all_written(self):
        return contents(self.log, self.folder)


@pytest.mark.slow
def test_look_alike_jobs_with_nodes_that_are_70_s_late_both_run(hosts):
    first, second = hosts(2).hosts
    early = [Node(first, "a", 0, port=1111), Node(second, "b", 1, port=2222)]
    assert [node.finding("port-mismatch")["certainty"] for node in early] == ["likely"] * 2
    time.sleep(70)
    late = [Node(second, "a", 1, port=1111), Node(first, "b", 0, port=2222)]
    assert [node.wait() for node in early + late] == [0] * 4


def test_visitor_with_other_arguments_and_another_node_count_is_turned_away_and_told_why(hosts):
    first, second = hosts(2).hosts
    main = Node(first, "main", 0, command="job.py --lr 1")
    visitor = Node(second, "visitor", 1, nodes=3, command="job.py --lr 2")
    assert visitor.wait() == 1
    assert "node1 gives the script other arguments than node0" in visitor.finding("config-mismatch")["evidence"][-1]
    assert [Node(second, "worker", 1, command="job.py --lr 1").wait(), main.wait()] == [0, 0]


def test_node_of_the_same_job_with_a_wrong_node_count_still_stops_it(hosts):
    nodes = [Node(host, "job", n, nodes=2 + n, command="job.py --lr 1") for n, host in enumerate(hosts(2).hosts)]
    assert [(node.wait(), node.finding("config-mismatch")["severity"]) for node in nodes] == [(1, "error")] * 2


@pytest.mark.parametrize("token", ["", "a token that both nodes have"])
def test_node_with_another_program_gets_more_than_codes_and_ranks_only_with_a_token(hosts, token):
    first, second = hosts(2).hosts
    env = {"RANKCALL_TOKEN": token}
    main = Node(first, "main", 0, command="private.py", script=PRIVATE, env=env)
    other = Node(second, "other", 1, command="other.py", script="import time; time.sleep(600)", env=env)
    assert [(node.wait(), node.finding("rank-crashed")["ranks"]) for node in (main, other)] == [(1, [0])] * 2
    assert "the unpublished idea" in main.finding("rank-crashed")["summary"]
    assert [text in other.all_written() for text in (b"unpublished", b"private.py")] == [bool(token)] * 2


@pytest.mark.parametrize("launcher", ["accelerate launch --cpu --num_processes 2", "deepspeed --num_gpus 2"])
def test_one_node_job_takes_the_originals_port_and_a_second_job_takes_another(hosts, launcher):
    (host,) = hosts(1).hosts
    script = "import os, sys, time\nopen(sys.argv[-1], 'w').write(os.environ['MASTER_PORT'])\ntime.sleep(600)\n"
    (host.home / "job.py").write_text(script)
    ports = []
    for name in ("first", "second"):
        host.start(["rankcall", *launcher.split(), "job.py", name], f"{name}.log")
        ports.append(until(lambda name=name: (host.home / name).exists() and (host.home / name).read_text()))
    assert ports[0] == "29500" != ports[1]
