"""The verdicts of `rankcall test` on logs of GPU ranks, which no test here can produce."""

import itertools

import pytest

from rankcall.diagnose.network.matrix import peers
from rankcall.model.measurements import Device, Workaround
from rankcall.model.plan import Member, Plan
from rankcall.model.selftest import Event
from rankcall.selftest.bad_links import bad_link
from rankcall.selftest.results import merge, rounds


def plan(nodes, each):
    return Plan(run_id="", main_port=1, members=[Member(f"gpu-{n}", n * each, each) for n in range(nodes)])


def trial(job, fault, speed=lambda source, target: 1e10):
    logs = {rank: [Event(device=Device(rank, "", f"cuda:{rank}"))] for rank in range(job.world)}
    for source, target in itertools.permutations(logs, 2):
        logs[source].append(fault(source, target) or Event(sent_to=target, bandwidth=speed(source, target)))
    return merge(logs, [], job)


@pytest.mark.fires("gpu-p2p-broken")
def test_the_test_that_lied_names_the_gpu_pair_and_the_workaround():
    job = plan(1, 4)
    run = trial(job, lambda *way: Event(damaged=way) if set(way) == {1, 2} else None)
    cause = bad_link(run, job, [Workaround("NCCL_P2P_DISABLE=1", True, 8e9)])
    assert (cause.code, cause.certainty, cause.ranks) == ("gpu-p2p-broken", "proven", [1, 2])
    assert cause.summary == "data is altered between rank 1 (cuda:1) and rank 2 (cuda:2) on gpu-0"
    assert all(words in cause.fix for words in ("NCCL_P2P_DISABLE=1", "host memory", "8 GB/s", "ACS"))
    assert bad_link(run, job, [Workaround("NCCL_P2P_DISABLE=1", False)]).certainty == "likely"


def test_node_that_works_only_without_rdma():
    job = plan(3, 1)
    run = trial(job, lambda *way: Event(broken=way) if 1 in way else None)
    cause = bad_link(run, job, [Workaround("NCCL_IB_DISABLE=1", True, 1e9)])
    assert (cause.code, cause.nodes) == ("rdma-fault", ["gpu-1"])


@pytest.mark.spares("link-slow")
def test_pci_beside_nvlink_and_ethernet_beside_both_are_not_slow():
    def speed(source, target):
        return 3e11 if source // 2 == target // 2 else 1.2e10 if source // 4 == target // 4 else 1.1e8

    assert not trial(plan(2, 4), lambda *way: None, speed).bad_pairs


def test_stage_passes_only_if_every_rank_says_so():
    done = [Event(stage="start"), Event(stage="start", result="passed")]
    assert merge({0: done, 1: done}, ["start"], plan(1, 2)).failure is None
    for logs in ({0: done}, {0: done, 1: done[:1]}, {}):
        assert "never finished" in merge(logs, ["start"], plan(1, 2)).failure.reason


@pytest.mark.parametrize("nodes", [2, 8, 9, 128])
def test_pairs_are_mutual_bounded_and_never_share_a_rank_or_a_network(nodes):
    assert all(n in peers(other, nodes) for n in range(nodes) for other in peers(n, nodes))
    assert len(peers(0, nodes)) == nodes - 1 if nodes <= 8 else len(peers(0, nodes)) <= 6
    for pairs in rounds(plan(nodes, 2), all_rails=True):
        ranks = [rank for pair in pairs for rank in pair]
        networks = [rank // 2 for pair in pairs if pair[0] // 2 != pair[1] // 2 for rank in pair]
        assert len(set(ranks)) == len(ranks) and len(set(networks)) == len(networks)
