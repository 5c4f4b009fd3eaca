"""`rankcall test --hosts`, over a real sshd."""

import json

import pytest

from support.servers import needs

pytestmark = [pytest.mark.netns, needs("sshd", "ssh")]

TEST = "rankcall test --hosts node0,node1 --run_dir run --ignore link-slow"


def saved(lab, name):
    return json.loads((lab.work / "run" / name).read_text())


def test_healthy_hosts_pass_with_one_summary(site):
    lab = site(2)
    output = lab.run(TEST)
    assert output.count("test passed: 2 ranks, 2 nodes, no GPU (gloo)") == 1, output
    assert saved(lab, "report.json")["outcome"] == "ok"
    measured = saved(lab, "measurements.json")
    assert [device["node"] for device in measured["placement"]] == ["node0", "node1"]
    assert {stage["result"] for stage in measured["stages"]} == {"passed"}


@pytest.mark.slow
def test_host_that_alters_payloads_ends_the_starters_output(site):
    lab = site(2)
    # Only the ports that the kernel picks: ssh would notice the damage, and hang up.
    lab.hosts[1].filter_input("tcp dport > 32767 tcp sport > 32767 meta length > 1400 @th,8000,8 set 0x55")
    output = lab.run(f"{TEST} --cpu --main_process_port 29500", status=1)
    assert output.count("test FAILED") == 1, output
    assert saved(lab, "report.json")["findings"][0]["code"] == "data-corrupted"
    assert "from node0 to node1" in output[output.rindex("\nerror[data-corrupted]") :]
