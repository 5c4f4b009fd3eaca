"""Names the node, the link or the GPU pair behind a failed `rankcall test`, and the workarounds."""

from collections.abc import Sequence, Set
from typing import NamedTuple

from rankcall.diagnose import fixes
from rankcall.model import backends, words
from rankcall.model.codes import Code
from rankcall.model.finding import Certainty, Finding
from rankcall.model.measurements import Pair, Workaround
from rankcall.model.plan import Plan
from rankcall.model.selftest import Run
from rankcall.selftest.results import node_of_ranks

NO_P2P = {"NCCL_P2P_DISABLE": "1"}
WITHIN_NODE = (NO_P2P, {"NCCL_SHM_DISABLE": "1"}, {**NO_P2P, "NCCL_SHM_DISABLE": "1"})
BETWEEN_NODES = ({"NCCL_IB_DISABLE": "1"},)

_COSTS = {
    "NCCL_P2P_DISABLE": "GPUs then exchange data through host memory",
    "NCCL_SHM_DISABLE": "GPUs without a direct link then use the network",
    "NCCL_IB_DISABLE": "the nodes then talk over TCP",
    **{backend.interface_variable: "all traffic then takes that network" for backend in backends.ALL},
}
# By the worst result of a pair: the code, what happens, and the cure.
_KINDS = {
    "corrupted": (Code.DATA_CORRUPTED, "data is altered", fixes.CORRUPTION),
    "failed": (
        Code.DATA_PATH_BLOCKED,
        "transfers hang or fail",
        "Look for a firewall or a broken route on this path, and at NCCL_DEBUG=INFO's output.",
    ),
    "slow": (
        Code.LINK_SLOW,
        "the link is slow",
        "Check its speed (`ethtool`), losses (`ip -s link`), shaping (`tc qdisc`, `nft list ruleset`) and load.",
    ),
}
_P2P_CURE = "Turn off PCI ACS in the firmware and boot with `iommu=pt`; with NVSwitch, check nvidia-fabricmanager."
_SHM_CURE = "Enlarge /dev/shm, and see that all ranks of a node share it."


def worst_pairs(run: Run) -> list[Pair]:
    return next(filter(None, ([pair for pair in run.pairs if pair.result == kind] for kind in _KINDS)), [])


def crosses_nodes(pairs: Sequence[Pair], plan: Plan) -> bool:
    nodes = node_of_ranks(plan)
    return any(nodes[pair.source] != nodes[pair.target] for pair in pairs)


class _Blame(NamedTuple):
    code: Code
    proven: bool
    where: str
    nodes: list[str]
    ranks: list[int]
    cure: str


def _between_nodes(bad: Sequence[Pair], plan: Plan, setting: Set[str]) -> _Blame:
    """`setting` names the variables with which the test passed, if it did."""
    code, _, cure = _KINDS[bad[0].result]
    nodes, names = node_of_ranks(plan), [member.host for member in plan.members]
    ways = {(nodes[pair.source], nodes[pair.target]) for pair in bad if nodes[pair.source] != nodes[pair.target]}
    blamed = [names[node] for node in _common(ways)]
    where = f"between {blamed[0]} and the other nodes" if len(blamed) == 1 else _route(ways, names)
    if "NCCL_IB_DISABLE" in setting:
        code, cure = (Code.RDMA_FAULT if code is Code.DATA_PATH_BLOCKED else code), fixes.RDMA
    proven = code is not Code.DATA_PATH_BLOCKED  # Damage to a message's header makes a transfer hang too.
    return _Blame(code, proven, where, blamed, [], cure)


def _within_nodes(bad: Sequence[Pair], run: Run, hosts: Sequence[str], setting: Set[str]) -> _Blame:
    """`hosts` is by rank."""
    code, _, cure = _KINDS[bad[0].result]
    ways = {(pair.source, pair.target) for pair in bad}
    ranks = _common(ways)
    blamed = list(dict.fromkeys(hosts[rank] for rank in ranks))
    names = [f"rank {rank}" for rank in range(len(hosts))]
    for device in run.placement if run.on_gpus else ():
        names[device.rank] += f" ({device.name})"
    where = f"between {names[ranks[0]]} and the others" if len(ranks) == 1 else _route(ways, names)
    proven = True
    if run.on_gpus and setting == {"NCCL_SHM_DISABLE"}:
        cure = _SHM_CURE
    elif run.on_gpus:
        code, cure = (code if code is Code.LINK_SLOW else Code.GPU_P2P_BROKEN), _P2P_CURE
        proven = code is Code.LINK_SLOW or "NCCL_P2P_DISABLE" in setting
    return _Blame(code, proven, f"{where} on {words.listing(blamed, 3)}", blamed, ranks, cure)


def bad_link(run: Run, plan: Plan, tried: Sequence[Workaround]) -> Finding:
    """`run` has tried the ranks in pairs, and some pairs were bad."""
    bad, hosts = worst_pairs(run), [plan.members[node].host for node in node_of_ranks(plan)]
    worked = next((way for way in tried if way.worked), None)
    setting = worked.names if worked else set()
    blame = _between_nodes(bad, plan, setting) if crosses_nodes(bad, plan) else _within_nodes(bad, run, hosts, setting)
    _, what, _ = _KINDS[bad[0].result]
    good = [pair.bandwidth for pair in run.pairs if pair.result == "passed"]
    evidence = [
        f"rank {p.source} on {hosts[p.source]} -> rank {p.target} on {hosts[p.target]}: {p.result}"
        + (f", {words.rate(p.bandwidth)}." if p.result == "slow" else ".")
        for p in bad[:6]
    ]
    evidence += [f"{words.counted(len(good), 'other path')} passed, at up to {words.rate(max(good))}."] if good else []
    evidence += [f"{way.setting} did not help." for way in tried if not way.worked]
    return Finding(
        code=blame.code,
        certainty=Certainty.PROVEN if blame.proven else Certainty.LIKELY,
        summary=f"{what} {blame.where}",
        nodes=blame.nodes,
        ranks=blame.ranks,
        evidence=evidence,
        fix=f"{describe_workaround(worked)}\nTo fix the cause: {blame.cure}" if worked else blame.cure,
    )


def describe_workaround(worked: Workaround) -> str:
    costs = words.listing([cost for name, cost in _COSTS.items() if name in worked.names])
    return f"With {worked.setting} the test passes; {costs}, at a bus bandwidth of {words.rate(worked.bus_bandwidth)}."


def unexplained(run: Run, cause: Finding | None, notices: Sequence[Finding]) -> Finding:
    """The cause of a failed test in which no pair is to blame. `cause` is the watchdog's."""
    stage = run.failure
    told = f"Stage '{stage.name}' failed: {stage.reason}." if stage else "Every stage had passed."
    if run.corrupted:
        fix = "Run the test again. If it recurs, test each node alone, and its memory."
        return Finding(code=Code.DATA_CORRUPTED, summary="a collective gave wrong data", evidence=[told], fix=fix)
    if cause and cause.code is not Code.CAUSE_UNKNOWN:
        return cause.noting(told)
    stalls = [n for n in notices if n.code in (Code.RANK_STUCK, Code.RANK_FROZEN, Code.RANK_BUSY, Code.NODE_LOST)]
    if run.late and stalls:
        return stalls[-1].noting(told)
    return Finding(
        code=Code.CAUSE_UNKNOWN,
        certainty=Certainty.LIKELY,
        summary=f"the test failed in stage '{stage.name}'" if stage else "the test's ranks did not end well",
        evidence=[told, *(cause.evidence if cause else ())],
        fix="Run it again with NCCL_DEBUG=INFO and TORCH_CPP_LOG_LEVEL=INFO, and then on each node alone.",
    )


def _common(ways: set[tuple[int, int]]) -> list[int]:
    """The end that all bad paths share, if there is one. Of a single bad link either end may be at fault."""
    shared = set.intersection(*map(set, ways))
    return sorted(shared if len(shared) == 1 else {end for way in ways for end in way})


def _route(ways: set[tuple[int, int]], names: Sequence[str]) -> str:
    (source, target), links = min(ways), {frozenset(way) for way in ways}
    if len(ways) == 1:
        return f"from {names[source]} to {names[target]}"
    more = f", and on {words.counted(len(links) - 1, 'more link')}" if len(links) > 1 else ""
    return f"between {names[source]} and {names[target]}{more}"
