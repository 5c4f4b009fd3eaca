"""The main job on real input: scripts that know nothing of rankcall, on two hosts with two ranks each."""

import re

import pytest

from support import ROOT

EXAMPLES = ROOT / "examples"
RESULT = re.compile(r"rank (\d) of 4: first loss (\S+) last loss (\S+) checksum (\S+)")


@pytest.mark.netns
@pytest.mark.parametrize("script", ["with_trainer.py", pytest.param("with_accelerate.py", marks=pytest.mark.slow)])
def test_unedited_bert_script_trains_across_two_hosts(hosts, script):
    network, launchers = hosts(2), []
    for node, host in enumerate(network.hosts):
        flags = f"--cpu --num_processes 4 --num_machines 2 --machine_rank {node} --main_process_ip node0"
        command = ["rankcall", "accelerate", "launch", *flags.split(), str(EXAMPLES / "bert" / script)]
        launchers.append(host.start(command, "log"))
    statuses = [launcher.wait(400) for launcher in launchers]
    output = "".join((host.home / "log").read_text() for host in network.hosts)
    assert statuses == [0, 0], output
    results = RESULT.findall(output)
    assert sorted(rank for rank, *_ in results) == list("0123")
    assert all(float(last) < float(first) - 1 for _, first, last, _ in results)
    assert len({checksum for *_, checksum in results}) == 1
