"""The main job on real input: scripts that know nothing of rankcall, on two hosts with two ranks each."""

import pytest

from support import ROOT, bert

EXAMPLES = ROOT / "examples"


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
    bert.assert_trained(output, 4)
