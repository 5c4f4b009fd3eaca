"""The checks that a node can make alone. Each read runs in a thread, since a mount or a driver may never answer.

A one-node job on CPU must start at once, so the modules that it does not need are imported only when they are used.
"""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from rankcall.collect.gpu.query import query_gpus
from rankcall.collect.host import leftovers, resources
from rankcall.collect.network.rdma import finds_libibverbs, nccl_settings, rdma_ports
from rankcall.diagnose.host import env_typos, gpus, risks
from rankcall.model import backends
from rankcall.model.gpus import Gpu, GpuFacts
from rankcall.model.hosts import Result, Traits, not_checked
from rankcall.model.network import Advert, Offer
from rankcall.model.plan import Plan
from rankcall.model.request import Request
from rankcall.wire.background import in_thread

T = TypeVar("T")

DISK_TIMEOUT = 4
TIMEOUT = 16  # For the GPU driver, another Python, and a name server, which gets two tries of five seconds.
SURVEY_TIMEOUT = 45  # The whole survey, with every read at its slowest.

NO_ANSWER = not_checked("it failed, or gave no answer in time")
_AMD_DRIVER = "/dev/kfd"  # RCCL follows NCCL's rules and reads its variables.


async def ask(read: Callable[[], T], timeout: float = DISK_TIMEOUT) -> T | None:
    """None if the read fails or takes too long."""
    try:
        return await asyncio.wait_for(in_thread(read), timeout)
    except (OSError, ValueError, asyncio.TimeoutError):
        return None


class Survey:
    """After `take`, this holds the node's `results` by check, its `traits` and its `offer`."""

    def __init__(self, plan: Plan, node: int, request: Request, environ: Mapping[str, str]) -> None:
        self._plan, self._request, self._environ = plan, request, environ
        self._alone, self._ranks = len(plan.members) == 1, plan.members[node].count
        self._settings = environ
        self._gpus: GpuFacts | None = None
        self._versions: dict[str, str] | None = None
        self._fabric: list[str] | None = None
        self.results: dict[str, Result] = {}
        self.traits = Traits()
        self.offer: Offer | None = None
        self.flag_names: dict[str, str] = {}  # The script's flags, by the digests that stand for them in `traits`.

    async def take(self) -> None:
        environ = self._environ
        reads: dict[str, Callable[[], Result]] = {
            "shared memory": lambda: risks.shared_memory(resources.space("/dev/shm")),
            "disk": lambda: risks.disks(resources.disks(environ)),
            "stale state": lambda: risks.stale_state(leftovers.unheld_locks(environ), leftovers.leftover_ranks()),
        }
        simple = asyncio.gather(*map(ask, reads.values()))
        self._settings = await ask(lambda: nccl_settings(environ)) or environ
        if self._request.device != "cpu":
            self._gpus = await ask(lambda: query_gpus(environ), TIMEOUT)
        devices, self.offer = await asyncio.gather(self._devices(), self._offer())
        limits = resources.limits()
        self.results = {
            **{name: result or NO_ANSWER for name, result in zip(reads, await simple, strict=True)},
            "open files": risks.open_files(limits, self._plan.world),
            "locked memory": risks.locked_memory(limits, bool(self._fabric)),
            "variables": env_typos.misspelt(self._settings),
            **devices,
        }
        if not self._alone:
            self.traits = await self._traits()

    @property
    def uses_nccl(self) -> bool:
        if self._request.device == "any":
            return bool(self._gpus and self._gpus.visible) or os.path.exists(_AMD_DRIVER)
        return self._request.device == "gpu"

    async def _devices(self) -> dict[str, Result]:
        if self._gpus or not self._alone:
            from rankcall.collect.host.software import versions

            self._versions = await ask(lambda: versions(self._request.python.value, self._environ), TIMEOUT)
        known = self._versions or {}
        results = {"GPUs": gpus.gpus(self._gpus, self._request, self._ranks, self._environ, known.get("CUDA", ""))}
        if len(used := self._gpus_in_use()) > 1:
            from rankcall.collect.gpu.pci import pci_facts

            results["PCI"] = gpus.peer_to_peer(await ask(lambda: pci_facts([gpu.bus_id for gpu in used])))
        if self.uses_nccl and not self._alone:
            results["RDMA"] = await ask(lambda: self._rdma(known.get("NCCL", ""))) or NO_ANSWER
        return results

    def _gpus_in_use(self) -> Sequence[Gpu]:
        return gpus.in_use(self._gpus, self._request, self._ranks) if self._gpus else []

    def _rdma(self, version: str) -> Result:
        from rankcall.diagnose.host.rdma import ports_in_use, rdma

        ports = rdma_ports()
        has_verbs = not ports or finds_libibverbs(self._settings, self._request.python.value)
        if ports is not None:
            self._fabric = sorted({port.link_layer for port in ports_in_use(ports, self._settings) if has_verbs})
        return rdma(ports, self._settings, version, has_verbs)

    async def _offer(self) -> Offer | None:
        """This node's addresses. Any address works within one node, so there we check only one that the user chose."""
        gloo = not self._alone or backends.GLOO.interface_variable in self._environ
        uses_nccl = self.uses_nccl and (not self._alone or backends.NCCL.interface_variable in self._settings)
        if not (gloo or uses_nccl):
            return None
        from rankcall.collect.network import interfaces

        if (known := await ask(interfaces.endpoints, TIMEOUT)) is None:
            return None
        reads: dict[str, Callable[[], Advert]] = {}
        if gloo:
            reads[backends.GLOO.name] = lambda: interfaces.gloo_advert(known, self._environ)
        if uses_nccl:
            reads[backends.NCCL.name] = lambda: interfaces.nccl_advert(known, self._environ, self._settings)
        adverts = await asyncio.gather(*(ask(read, TIMEOUT) for read in reads.values()))
        return Offer(
            adverts={backend: advert for backend, advert in zip(reads, adverts, strict=True) if advert},
            addresses=[endpoint for endpoint in known if not endpoint.scope][:64],
            stack=interfaces.stack(),
            port_range=interfaces.port_range(),
            probes_mtu=interfaces.probes_mtu(),
        )

    async def _traits(self) -> Traits:
        from rankcall.collect.host.software import digest, flags, program_digest
        from rankcall.diagnose.host.consistency import settings_to_compare

        program, salt = self._request.program, self._plan.run_id
        given = flags(program.arguments, self._environ) if program else {}
        self.flag_names = {digest(flag, salt): flag for flag in given}
        script = await ask(lambda: program_digest(program)) if program else None
        return Traits(
            versions=self._versions,
            program=script or "",
            arguments={digest(flag, salt): digest(value, salt) for flag, value in given.items()} if program else None,
            settings=settings_to_compare(self._settings),
            gpus=[] if gpus.ranks_may_share(self._settings) else [gpu.uuid for gpu in self._gpus_in_use()],
            host_id=digest(self._settings.get("NCCL_HOSTID", ""), salt),
            fabric=self._fabric,
        )
