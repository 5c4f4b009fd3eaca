"""The examples with the ranks on other releases of torch. The first run builds their environments, of several GB."""

import json

import pytest
import torch_releases

from support import ROOT, bert

pytestmark = pytest.mark.slow

LIBRARIES = ["accelerate==1.16.0", "transformers==5.27.1"]


def on_two_hosts(hosts, release, script, packages=()):
    """Two ranks on each. Returns each launcher's status and report, and all their output."""
    python, _ = torch_releases.environment(release, torch_releases.CACHE, packages)
    network, launchers = hosts(2), []
    for node, host in enumerate(network.hosts):
        flags = f"--cpu --num_processes 4 --num_machines 2 --machine_rank {node} --main_process_ip node0"
        command = ["rankcall", "accelerate", "launch", *flags.split(), str(ROOT / "examples" / script)]
        launchers.append(host.start(command, "log", {"RANKCALL_PYTHON": str(python), "RANKCALL_RUN_DIR": "run"}))
    statuses = [launcher.wait(400) for launcher in launchers]
    reports = [json.loads((host.home / "run/report.json").read_text()) for host in network.hosts]
    return statuses, reports, "".join((host.home / "log").read_text() for host in network.hosts)


@pytest.mark.netns
@pytest.mark.parametrize("release", ["2.9", "2.16"])
@pytest.mark.parametrize("script", ["with_trainer.py", "with_accelerate.py"])
def test_bert_trains(hosts, release, script):
    statuses, reports, output = on_two_hosts(hosts, release, f"bert/{script}", LIBRARIES)
    assert statuses == [0, 0], output
    bert.assert_trained(output, 4)
    # On a busy machine ranks may be told that they wait.
    assert {each["code"] for each in reports[0]["findings"]} <= {"rank-stuck", "rank-busy", "rank-slow"}, output


@pytest.mark.netns
@pytest.mark.parametrize("release", ["2.9", "2.16"])
def test_the_readmes_hang_is_named(hosts, release):
    statuses, reports, output = on_two_hosts(hosts, release, "hang.py")
    assert statuses == [1, 1], output
    source = (ROOT / "examples/hang.py").read_text().splitlines()
    for cause in (report["findings"][0] for report in reports):
        assert (cause["code"], cause["ranks"]) == ("collective-mismatch", [0]), output
        lines = {source[place["line"] - 1].strip() for place in cause["locations"]}
        assert lines == {"dist.all_gather(losses, loss)", "dist.barrier()"}


def test_job_starts_on_a_torch_whose_default_store_cannot_take_over_a_socket(bench):
    python, _ = torch_releases.environment("2.6", torch_releases.CACHE)
    bench.start(f"test --cpu --num_processes 2 --python {python}").succeeds()
