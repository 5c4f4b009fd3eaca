"""What `rankcall attach` concludes from an ssh that got an answer only with small packets."""

import pytest

from rankcall.diagnose.job import attached
from rankcall.model.attach import SampledHost, SampledJob, Search, Unanswered
from rankcall.model.calls import Frame
from rankcall.model.ranks import RankView

IN_ALL_REDUCE = [
    Frame("/venv/site-packages/torch/distributed/distributed_c10d.py", 1, "all_reduce"),
    Frame("/home/me/train.py", 20, "main"),
]
TO_NODE_1 = Unanswered(address="198.51.100.2", port=40_000, connecting=False, backlog=9000, mtu=1500)


def node(rank, unanswered):
    name = f"node{rank}"
    view = RankView(rank=rank, host=name, stack=IN_ALL_REDUCE, still=2, activity="idle")
    job = SampledJob(
        name="job",
        world=2,
        host=name,
        launcher=1,
        views=[view],
        numbered_here=False,
        idleness=None,
        unanswered=[(rank, each) for each in unanswered],
        has_spy=True,
    )
    return SampledHost(host=name, addresses=[f"198.51.100.{rank + 1}"], jobs=[job], launchers=[])


@pytest.mark.parametrize(
    ("origin", "unanswered", "code"),
    [
        ("node0", [TO_NODE_1], "mtu-mismatch"),
        ("node0", [], "mtu-mismatch"),
        ("laptop", [TO_NODE_1], "data-path-blocked"),
        ("laptop", [], "rank-stuck"),
    ],
)
def test_only_a_path_between_the_jobs_own_hosts_tells_of_its_mtu(origin, unanswered, code):
    hosts = [node(0, unanswered), node(1, [])]
    search = Search(hosts=hosts, origin=origin, small_packets=["node1"])
    [finding], _ = attached.judge([host.jobs[0] for host in hosts], search)
    assert finding.code == code
