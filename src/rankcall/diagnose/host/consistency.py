"""What must be the same on every node: software, the program and some settings."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from msgspec import structs

from rankcall.diagnose import fixes
from rankcall.diagnose.host.risks import risk
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import Finding
from rankcall.model.hosts import Result, Traits, not_checked
from rankcall.model.secrets import redact

UNSET = "unset"
# Settings that shape the protocol between ranks, each with the values that mean the same as leaving it unset.
MUST_AGREE: Mapping[str, tuple[str, ...]] = {
    **dict.fromkeys(["NCCL_ALGO", "NCCL_PROTO", "NCCL_NET", "NCCL_BUFFSIZE", "NCCL_NTHREADS", "NCCL_CROSS_NIC"], ()),
    **dict.fromkeys(["NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS", "NCCL_P2P_NET_CHUNKSIZE", "NCCL_NVLS_ENABLE"], ()),
    **dict.fromkeys(["NCCL_SOCKET_FAMILY", "NCCL_SOCKET_NTHREADS", "NCCL_NSOCKS_PERTHREAD"], ()),
    **dict.fromkeys(["NCCL_IB_DISABLE", "NCCL_P2P_DISABLE", "NCCL_PXN_DISABLE", "NCCL_COLLNET_ENABLE"], ("0",)),
    **dict.fromkeys(["TORCH_DIST_INIT_BARRIER", "TORCH_GLOO_LAZY_INIT", "TORCH_NCCL_BLOCKING_WAIT"], ("0",)),
    "NCCL_IB_QPS_PER_CONNECTION": ("1",),
    "GLOO_DEVICE_TRANSPORT": ("TCP",),
    "TORCH_DISTRIBUTED_DEBUG": ("OFF", "INFO"),  # DETAIL adds collectives of its own.
}
GLOO_COUNT = "the number of names in GLOO_SOCKET_IFNAME"  # Gloo pairs its devices up by position.


def settings_to_compare(settings: Mapping[str, str]) -> dict[str, str]:
    """The allow-list of variables that may leave a node."""
    given = {name: settings.get(name, "").strip() for name in MUST_AGREE}
    chosen = {name: redact(value)[:80] for name, value in given.items() if value.upper() not in ("", *MUST_AGREE[name])}
    return {**chosen, GLOO_COUNT: str(settings.get("GLOO_SOCKET_IFNAME", "").removesuffix(",").count(",") + 1)}


class Comparison:
    """The nodes' traits side by side. `flag_names` gives the main node's own flags, by digest."""

    def __init__(self, traits: Mapping[int, Traits], hosts: Sequence[str], flag_names: Mapping[str, str]) -> None:
        self._traits, self._hosts, self._flag_names = dict(sorted(traits.items())), hosts, flag_names

    def results(self) -> dict[str, dict[int, Result]]:
        """By check and node. A finding is listed in the result of each node that it blames."""
        checks: dict[str, tuple[Iterator[tuple[Finding, list[int]]], Callable[[Traits], str]]] = {
            "versions": (self._versions(), lambda t: ", ".join(map(" ".join, (t.versions or {}).items()))),
            "program": (self._program(), lambda traits: traits.program and f"digest {traits.program}"),
            "settings": (self._settings(), lambda traits: "those that must agree do"),
        }
        table = {}
        for name, (faults, describe) in checks.items():
            found = [(finding, set(nodes)) for finding, nodes in faults]
            details = {node: describe(traits) for node, traits in self._traits.items()}
            comparable = sum(map(bool, details.values())) > 1
            table[name] = {
                node: Result(detail, [finding for finding, nodes in found if node in nodes])
                if detail and comparable
                else not_checked("nothing to compare")
                for node, detail in details.items()
            }
        return table

    def shared_hardware(self) -> Iterator[tuple[str, Finding, list[int]]]:
        """Findings for the GPU and RDMA checks that no node can see alone, with the nodes that they blame."""
        owners: dict[tuple[str, str, str], list[int]] = {}
        for node, traits in self._traits.items():
            for uuid in traits.gpus:
                owners.setdefault((self._hosts[node], traits.host_id, uuid), []).append(node)
        if shared := {uuid: nodes for (_, _, uuid), nodes in owners.items() if len(nodes) > 1}:
            evidence = [f"{words.numbered('Node', nodes)} would take {uuid}." for uuid, nodes in shared.items()]
            fix = "Give each launcher on that host its own GPUs, with CUDA_VISIBLE_DEVICES."
            finding = risk(Code.GPU_DUPLICATE, "two launchers on one host would use the same GPU", evidence[:8], fix)
            yield "GPUs", *self._blaming(finding, sorted({node for nodes in shared.values() for node in nodes}))
        fabrics = {n: words.listing(t.fabric) or "no RDMA" for n, t in self._traits.items() if t.fabric is not None}
        fix = "Bring the same kind of port up on every node, or set NCCL_IB_DISABLE=1 on all of them."
        for finding, nodes in self._differing(fabrics, Code.RDMA_FAULT, "the nodes would use different networks", fix):
            yield "RDMA", finding, nodes

    def _versions(self) -> Iterator[tuple[Finding, list[int]]]:
        known = {node: traits.versions for node, traits in self._traits.items() if traits.versions is not None}
        for package in list(dict.fromkeys(name for versions in known.values() for name in versions))[:16]:
            values = {node: versions.get(package, "not installed") for node, versions in known.items()}
            if package == "Python":  # Its patch releases read each other's pickles and run the same wheels.
                values = {node: value.rpartition(".")[0] for node, value in values.items()}
            summary = f"the nodes have different versions of {package}"
            yield from self._differing(values, Code.VERSION_MISMATCH, summary, fixes.SAME_SOFTWARE)

    def _program(self) -> Iterator[tuple[Finding, list[int]]]:
        digests = {node: f"SHA-256 {traits.program}..." for node, traits in self._traits.items() if traits.program}
        fix = "Copy one version of the script to every node."
        yield from self._differing(digests, Code.CODE_MISMATCH, "the nodes would run different scripts", fix)
        given = {node: traits.arguments for node, traits in self._traits.items() if traits.arguments is not None}
        variants = {tuple(sorted(arguments.items())): None for arguments in given.values()}
        numbers = {variant: f"variant {number}" for number, variant in enumerate(variants, 1)}
        values = {node: numbers[tuple(sorted(arguments.items()))] for node, arguments in given.items()}
        summary, fix = "the nodes give the script different arguments", "Unless that is meant, use one command on all."
        for finding, nodes in self._differing(values, Code.CODE_MISMATCH, summary, fix):
            first = next(iter(given.values()))
            odd = {flag for arguments in given.values() for flag, _ in arguments.items() ^ first.items()}
            names = sorted({self._flag_names.get(flag, f"a flag that {self._hosts[0]} lacks") for flag in odd})
            yield finding.noting(f"They differ in {words.listing(names)}."), nodes

    def _settings(self) -> Iterator[tuple[Finding, list[int]]]:
        for name in (*MUST_AGREE, GLOO_COUNT):
            values = {node: traits.settings.get(name, UNSET) for node, traits in self._traits.items()}
            fix = "Make it the same on every node: see the shell's start-up files and nccl.conf."
            yield from self._differing(values, Code.ENV_MISMATCH, f"the nodes disagree on {name}", fix)

    def _differing(
        self, values: Mapping[int, str], code: Code, summary: str, fix: str
    ) -> Iterator[tuple[Finding, list[int]]]:
        """Blames the nodes outside a majority or, where there is none, all of them."""
        groups: dict[str, list[int]] = {}
        for node, value in values.items():
            groups.setdefault(value.lower(), []).append(node)
        if len(groups) < 2:
            return
        sides = sorted(groups.values(), key=len, reverse=True)
        evidence = [f"{words.listing([self._hosts[n] for n in side], 3)}: {values[side[0]]}" for side in sides[:8]]
        blamed = sides[1:] if 2 * len(sides[0]) > len(values) else sides
        yield self._blaming(risk(code, summary, evidence, fix), sorted(node for side in blamed for node in side))

    def _blaming(self, finding: Finding, nodes: list[int]) -> tuple[Finding, list[int]]:
        return structs.replace(finding, nodes=list(dict.fromkeys(self._hosts[node] for node in nodes))), nodes
