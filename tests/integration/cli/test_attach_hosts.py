"""`rankcall attach` on the lab's hangs, under plain torchrun on two hosts."""

import dataclasses
import json
import re
import shutil
import sys

import pytest

from integration.remote.conftest import site as site
from support.lab import attaching, judge
from support.lab.scenarios import SCENARIOS
from support.lab.trial import Scenario
from support.launching import until
from support.servers import needs

pytestmark = [pytest.mark.netns, needs("sshd", "py-spy")]
# Under torchrun, the lab's other faults end the job or do no harm.
HANGS = [
    "ports-differ", "ports-differ-in-cloud", "both-rank-zero", "two-workers-one-rank", "third-node-never-starts",
    "node-counts-differ", "main-port-taken", "main-name-unknown", "main-address-of-nobody", "main-port-filtered",
    "only-main-port-open", "switch-drops-jumbo-frames", "uneven-batches", "rank-stuck", "rank-frozen", "cable-cut",
    "node-loses-power",
]  # fmt: skip


def cause_of(site, flags, codes):
    """A network's fault takes some seconds to show. Until then attach may be vague, but it must not be wrong."""

    def found():
        report, _ = attaching.attach(site, flags)
        first = report["findings"][0] if report and report["findings"] else {"code": "", "severity": ""}
        assert first["code"] in codes or first["severity"] != "error", json.dumps(report["findings"], indent=1)
        return first["code"] in codes and first

    return until(found, 60)


@pytest.mark.parametrize(
    "name", ["gather-on-main-only", *(pytest.param(name, marks=pytest.mark.slow) for name in HANGS)]
)
def test_hang_gets_its_cause_its_rank_and_its_lines(site, name):
    scenario = next(row for row in SCENARIOS if row.name == name)
    if name == "node-counts-differ":  # torchrun is sure to hang only if it is the main node that expects more.
        scenario = dataclasses.replace(scenario, settings={0: {"num_machines": 3}})
    lab = site(scenario.nodes, sshd=[])
    attaching.start(scenario, lab)
    cause = cause_of(lab, attaching.all_hosts(lab), scenario.error.split())
    assert (cause["ranks"], cause["certainty"]) == (list(scenario.culprits), "likely")
    assert cause["nodes"] == [f"node{rank // scenario.per_node}" for rank in scenario.culprits] or not scenario.culprits
    assert set(scenario.hosts) <= set(cause["nodes"])
    places = {(place["file"].rpartition("/")[2], place["line"]) for place in cause["locations"]}
    assert judge.blamed_lines(scenario) <= places
    if scenario.stage == "watchdog":
        assert not any((host.home / "ended").exists() for host in lab.hosts), "attach must leave the job running"


@pytest.mark.parametrize("deaf", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_tunnel_that_drops_packets_of_the_usual_size_is_named_though_ssh_stalls_too(site, deaf):
    lab = site(2, sshd=[])
    for host in lab.hosts:
        host.ip("link set eth0 gso_max_segs 1")
    rule = "iif eth0 meta length > 1400 drop"
    lab.hosts[deaf].nft(f"table inet tunnel {{\nchain input {{\ntype filter hook input priority -1\n{rule}\n}}\n}}")
    attaching.start(Scenario("tunnel", "preflight", "", job="healthy.py endless"), lab)
    cause = cause_of(lab, attaching.all_hosts(lab), ["mtu-mismatch"])
    assert "ssh from node0 to node1 got an answer only when it kept to small packets." in cause["evidence"]


@pytest.mark.slow
def test_host_that_is_only_slow_to_answer_is_not_said_to_drop_packets(site):
    """Both tries wait for the same thing, as they would for a file server, and the second is a little quicker."""
    lab = site(2, sshd=[])
    waits = "cd; if mkdir first; then sleep 6; touch ready; sleep 0.3; fi; until [ -e ready ]; do sleep 0.05; done"
    lab.start_sshd(1, bashrc=waits)
    asks = "from rankcall.cli.attach_hosts import *; print(repr(ask('node1', commands('node1', '')['node1'])))"
    assert re.search(r"result=SampledHost.*link=''", lab.run([sys.executable, "-c", asks]))
    assert (lab.hosts[1].home / "sshd.log").read_text().count("Accepted publickey") == 2


@pytest.mark.slow
def test_job_that_trains_on_two_hosts_is_not_accused(site):
    lab = site(2, sshd=[])
    attaching.launch(Scenario("endless", "watchdog", "", job="healthy.py endless"), lab)
    until(lambda: len(list(lab.folder.glob("training-*"))) == 2)
    for _ in range(3):
        assert attaching.attach(lab, attaching.all_hosts(lab))[0]["findings"] == []


@pytest.mark.slow
@needs("slurmctld", "slurmd", "munged", "srun")
def test_slurm_job_is_gathered_by_its_id(site):
    lab = site(2, sshd=[])
    lab.start_slurm()
    (lab.work / "waits.py").write_text("import queue\nopen('up', 'w')\nqueue.Queue().get()\n")
    job = lab.run(["sbatch", "--parsable", "-N2", "--wrap", f"srun {shutil.which('python')} waits.py"]).strip()
    until((lab.work / "up").exists)
    cause = cause_of(lab, f"--slurm_job {job}", ["job-stalled"])
    assert (cause["code"], [(place["line"], place["ranks"]) for place in cause["locations"]]) == (
        "job-stalled",
        [(3, [0, 1])],
    )
    assert "JobState=RUNNING" in lab.run(f"scontrol show job {job}")
    lab.run(f"scancel {job}")
