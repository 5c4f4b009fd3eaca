"""Pods as Kubernetes documents them: their variables, host names and /etc/hosts. No cluster runs here."""

import pytest
import yaml

from support import ROOT
from support.servers import TIMEOUT

pytestmark = pytest.mark.netns

MANIFEST = ROOT / "examples/clusters/indexed-job.yaml"


def run_pods(lab, command, variables):
    pods = [lab.type(command, on=index, **variables(index)) for index in range(len(lab.hosts))]
    assert [pod.wait(TIMEOUT) for pod in pods] == [0] * len(pods), lab.output


def test_the_shipped_indexed_job_trains(site):
    service, job = yaml.safe_load_all(MANIFEST.read_text())
    name, pod = job["metadata"]["name"], job["spec"]["template"]["spec"]
    assert pod["subdomain"] == service["metadata"]["name"]
    lab = site(job["spec"]["completions"], sshd=[])
    for index, host in enumerate(lab.hosts):
        host.name = f"{name}-{index}"
    for host in lab.hosts:
        host.names = {f"{h.name}.{pod['subdomain']}.default.svc.cluster.local {h.name}": h.address for h in lab.hosts}
    command = pod["containers"][0]["command"]
    run_pods(lab, [*command[:-1], "--cpu", command[-1]], lambda index: {"JOB_COMPLETION_INDEX": str(index)})
    lab.assert_trained(["train-0", "train-1"])


def test_a_pytorchjob_needs_no_flags(site):
    lab = site(2, sshd=[])
    common = {"MASTER_ADDR": "node0", "MASTER_PORT": "23456", "WORLD_SIZE": "4", "PET_NNODES": "2"}
    common["PET_NPROC_PER_NODE"] = "2"
    run_pods(lab, "rankcall launch --cpu tell.py", lambda pod: common | {"RANK": str(pod), "PET_NODE_RANK": str(pod)})
    assert lab.places("RANK", "WORLD_SIZE", "MASTER_PORT") == [
        (f"node{rank // 2}", str(rank), "4", "23456") for rank in range(4)
    ]
