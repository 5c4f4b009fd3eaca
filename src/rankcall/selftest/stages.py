"""The work of `rankcall test`: the stages; after a failure, the search for a bad pair and for a workaround."""

from collections.abc import Mapping, Sequence

from msgspec import structs

from rankcall.agent.node import Launcher
from rankcall.diagnose.network.in_use import is_broken_path
from rankcall.model import backends
from rankcall.model.codes import Code
from rankcall.model.finding import Finding, Refusal
from rankcall.model.measurements import Measurements, Pair, Stage, Workaround
from rankcall.model.selftest import Run
from rankcall.selftest import bad_links
from rankcall.selftest.other_networks import other_networks
from rankcall.selftest.run import Start

TRANSFERS = (
    *("start", "broadcast", "all_reduce", "reduce", "all_gather", "gather", "scatter", "reduce_scatter"),
    *("all_to_all", "barrier", "send/recv", "random state", "sweep", "links"),
)
# What the watchdog may say when the fault is in a link. Any other cause is known, and pairs would add nothing.
INCONCLUSIVE = {
    *(Code.CAUSE_UNKNOWN, Code.RANK_CRASHED, Code.DATA_CORRUPTED, Code.RDMA_FAULT, Code.COLLECTIVE_MISMATCH),
    *(Code.RANK_STUCK, Code.RANK_BUSY),
}


class SelfTest:
    """Every node takes the same steps, because each step depends only on results that all nodes have received."""

    def __init__(self, launcher: Launcher) -> None:
        self._launcher, self._plan = launcher, launcher.session.plan
        self._first = Start(launcher, (*TRANSFERS, "training", "finish"), launcher.request.device != "cpu")
        self._pairs: Sequence[Pair] = ()
        self._tried: list[Workaround] = []

    async def run(self) -> Finding | None:
        """The cause of the test's failure."""
        await self._launcher.preflight()
        first = await self._first.go()
        if first.passed and (not first.run.bad_pairs or Code.LINK_SLOW in self._plan.policy.ignore):
            return None
        cause = None if first.passed else bad_links.unexplained(first.run, first.cause, self._launcher.journal.notices)
        if not self._may_be_a_link():
            return cause
        try:
            return await self._search(cause)
        except Refusal as refusal:
            if cause is None or refusal.finding.code is Code.INTERRUPTED:
                raise
            return cause.noting(f"The search for a bad link ended early: {refusal.finding.summary}.")

    def measurements(self) -> Measurements:
        run = self._first.run
        nodes = {node for node, m in enumerate(self._plan.members) for d in run.placement if d.rank in m.ranks}
        return Measurements(
            ranks=len(run.placement),
            nodes=len(nodes),
            devices=len({(d.node, d.uuid or d.name) for d in run.placement if d.name != "cpu"}),
            backend=_backend(run) if run.placement else "",
            placement=run.placement,
            stages=[self._marked(stage) for stage in run.stages],
            sweep=run.sweep,
            pairs=self._pairs or run.pairs,
            workarounds=self._tried,
        )

    def _marked(self, stage: Stage) -> Stage:
        if stage.name == "links" and stage.result == "passed" and any(p.result != "passed" for p in self._pairs):
            return structs.replace(stage, result="failed", reason="a link is slow")
        return stage

    def _may_be_a_link(self) -> bool:
        run, cause = self._first.run, self._first.cause
        # Under DeepSpeed's conventions rank 0 hosts the store, and no pair could meet without it.
        if self._plan.world == 1 or len(run.placement) < self._plan.world or not self._launcher.request.agent_store:
            return False
        if run.corrupted or self._first.passed:
            return True
        in_transfer = run.failure is not None and (run.failure.name in TRANSFERS or run.late)
        return in_transfer and (cause is None or (cause.code in INCONCLUSIVE and not is_broken_path(cause)))

    async def _search(self, cause: Finding | None) -> Finding | None:
        first = self._first.run
        self._launcher.journal.tell("trying the ranks in pairs")
        self._launcher.journal.ignore |= {Code.WATCH_DEGRADED}  # These ranks go without the probe on purpose.
        pairs = (await Start(self._launcher, ["pairs"], first.on_gpus).go()).run
        if not pairs.bad_pairs and first.corrupted:  # Damage that was seen once has happened, whether or not it recurs.
            pairs = structs.replace(first, pairs=[pair for pair in first.pairs if pair.result != "slow"])
        if not pairs.pairs and not cause:
            pairs = first
        self._pairs = pairs.pairs
        bad = bad_links.worst_pairs(pairs)
        if not bad and not (cause and first.on_gpus):
            return cause
        await self._retry(bad_links.crosses_nodes(bad, self._plan) if bad else None)
        if bad or not cause:
            finding = bad_links.bad_link(pairs, self._plan, self._tried)
            return (
                finding.noting(f"Stage '{stage.name}' failed: {stage.reason}.") if (stage := first.failure) else finding
            )
        worked = next((way for way in self._tried if way.worked), None)
        return cause.noting(
            "Every pair of ranks works by itself.", *([bad_links.describe_workaround(worked)] if worked else [])
        )

    async def _retry(self, between_nodes: bool | None) -> None:
        """Tries the known workarounds until one works. `between_nodes` is None where the place is unknown."""
        launcher, first = self._launcher, self._first.run
        ways: list[Mapping[str, str]] = list(bad_links.WITHIN_NODE) if first.on_gpus and not between_nodes else []
        if between_nodes is not False and len(self._plan.members) > 1:
            environ = {**launcher.environ, **launcher.request.exports, **launcher.repairs}
            networks = await launcher.unless_ended(other_networks(launcher.session, _backend(first), environ))
            plain = bad_links.BETWEEN_NODES if first.on_gpus else ()
            ways += [*plain, *({**(plain[0] if plain else {}), **network} for network in networks)]
        for variables in ways:
            setting = " ".join(f"{name}={value}" for name, value in variables.items())
            launcher.journal.tell(f"trying again with {setting}")
            retry = await Start(launcher, (*TRANSFERS, "finish"), first.on_gpus).go(variables)
            peak = max((point.bus_bandwidth for point in retry.run.sweep), default=0)
            self._tried.append(Workaround(setting, retry.passed and not retry.run.bad_pairs, peak))
            if self._tried[-1].worked:
                return


def _backend(run: Run) -> str:
    return (backends.NCCL if run.on_gpus else backends.GLOO).name
