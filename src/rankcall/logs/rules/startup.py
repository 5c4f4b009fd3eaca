"""Jobs that never started: refused settings, ssh, an unusable address, and launchers that disagree."""

import ipaddress
import re
from collections.abc import Sequence

from msgspec import structs

from rankcall.diagnose import fixes
from rankcall.diagnose.guesses import guessed, likely, proven
from rankcall.diagnose.rendezvous import roll_call
from rankcall.logs.model import Kind
from rankcall.logs.reconstruct.job import LoggedJob
from rankcall.logs.reconstruct.topology import Launch
from rankcall.logs.rules.meeting import THIS_HOST
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import Finding
from rankcall.model.rendezvous import NodeInfo, RollCall
from rankcall.model.request import Shape
from rankcall.model.setting import Origin, Setting

_WAITED = (Kind.CLIENTS_MISSING, Kind.BARRIER_SHORT, Kind.RENDEZVOUS_TIMEOUT, Kind.KEYS_MISSING, Kind.DIAL_FAILED)
_PDSH_GAVE_UP = "ssh exited with"
_STARTING_LINES = 30  # That a launcher may print between its settings and its wait for the other nodes.
_HOST_NAME = re.compile(r"[\w][\w.-]*")


def refused_flag(job: LoggedJob) -> Finding | None:
    one = job.log.first(Kind.BAD_SETTING)
    after_success = job.log.first(Kind.FINISHED) and not job.log.first(Kind.WORKER_FAILED, Kind.SOME_WORKER_FAILED)
    if one and not job.own_faults and not after_success:  # A parser of flags prints no traceback.
        fix = "Correct the flag that the message names."
        if "--local" in one.text:
            fix = "Have the script accept --local_rank and --local-rank, or start it with torchrun and read LOCAL_RANK."
        refusal = one["refusal"].strip() or one.text.partition(": error: ")[2]
        return proven(Code.CONFIG_INVALID, f"a flag was refused: {refusal}", one, fix=fix)
    return None


def no_launcher(job: LoggedJob) -> Finding | None:
    """A script goes on after a command that it cannot find, so that counts only where nothing ran after it."""
    one = job.log.first(Kind.NO_PROGRAM)
    if not one or job.trained or job.log.traces or not job.ends_on(one.place):
        return None
    fix = "Activate the environment that has it, in the job's own script and on every node, or give its full path."
    return proven(Code.CONFIG_INVALID, f"`{one['program']}` was not found", one, fix=fix)


def ssh_failed(job: LoggedJob) -> Finding | None:
    # Scripts use ssh too, to fetch code and data.
    found = [one for one in job.log.all(Kind.SSH_FAILED) if one.place.rank is None and "git@" not in one.text]
    if not found or job.trained:
        return None
    raised = job.raised_with(Kind.SSH_FAILED)
    from_launcher = raised or any(one.place.host or _PDSH_GAVE_UP in one.text for one in found)
    if not (raised or (from_launcher and job.failed) or job.ends_on(found[-1].place)):
        return None
    ran = job.log.first(Kind.SOME_WORKER_FAILED) and all(_PDSH_GAVE_UP in one.text for one in found)
    if not raised and (job.own_faults or ran):
        return None  # ssh passes on the status of a launcher that did run.
    hosts = list(dict.fromkeys(filter(None, (one["host"] or one.place.host for one in found))))
    finding = proven(
        Code.SSH_FAILED,
        f"the job could not be started over ssh{f' on {words.listing(hosts)}' if hosts else ''}",
        *found[:4],
        nodes=hosts,
        fix=f"Make `ssh -o BatchMode=yes {hosts[0] if hosts else 'HOST'} true` succeed from the node that launches. "
        "For a job on one node, remove the hostfile.",
    )
    return finding if from_launcher else guessed(finding)


def port_taken(job: LoggedJob) -> Finding | None:
    if not (one := job.decisive(Kind.PORT_TAKEN)):
        return None
    # With the c10d rendezvous, a launcher that cannot listen logs this and then dials the one that could.
    outlived = job.log.first(*_WAITED, Kind.WORK) or not job.ends_on(one.place)
    if outlived and not job.raised_with(Kind.PORT_TAKEN):
        return None
    port = one["port"] or next((other["port"] for other in job.log.all(Kind.PORT_TAKEN) if other["port"]), "")
    one_each = " Under srun, start one launcher on each node (--ntasks-per-node=1)." * bool(
        job.log.first(Kind.TASK_ENDED)
    )
    return proven(
        Code.PORT_IN_USE,
        f"{f'port {port}' if port else 'the main port'} is already in use",
        one,
        "The holder is usually another job, what is left of an earlier one, or a second launcher of this job.",
        nodes=[job.topology.host(one.place.source)],
        fix=f"{fixes.ANOTHER_PORT} `ss -ltnp 'sport = :{port or 'PORT'}'` names it.{one_each}",
    )


def unusable_address(job: LoggedJob) -> Finding | None:
    """torch retries a name that it cannot look up until its timeout, and speaks only of IPv6 meanwhile."""
    unknown = job.log.all(Kind.NAME_UNKNOWN)
    if not unknown or job.own_faults or job.trained:
        return None
    one, address = unknown[-1], unknown[-1]["address"]
    gave_up = any(dial["address"] in (address, "") for dial in job.log.all(Kind.DIAL_FAILED))
    # Each try prints the line, so a name that drew only one or two was found later, as a pod's is.
    repeated = len(unknown) > 2
    looping = job.ends_on(one.place) and (repeated or job.failed)
    source = next((told for told in job.log.all(Kind.SETTING) if told["value"] == address), None)
    if re.fullmatch(r"\[[\da-fA-F:]+\]", address):
        summary = f"the main address {address} is looked up as a name because of its square brackets"
        return proven(Code.NAME_UNRESOLVABLE, summary, source, one, fix=f"Set the main address to {address[1:-1]}.")
    if not _HOST_NAME.fullmatch(address) and not _is_ip(address):
        fix = "Set the main address (--master_addr, --main_process_ip) to the main node's name or IP address."
        if source and "Using IP address of" in source.text:
            fix += " DeepSpeed took it from the output of ssh: silence what the shell's start-up files print."
        summary = f"the main address is '{address}', which is no host name or IP address"
        return proven(Code.CONFIG_INVALID, summary, source, one, fix=fix)
    if _is_ip(address) or not (gave_up or looping):
        return None  # The IPv6 lookup of an IPv4 address fails in healthy jobs too.
    found = proven(
        Code.NAME_UNRESOLVABLE,
        f"the main node's name, {address}, cannot be looked up",
        one,
        nodes=list(dict.fromkeys(job.topology.host(other.place.source) for other in unknown)),
        fix=f"Check `getent hosts {address}` on each node. Use the main node's IP address, or add it to /etc/hosts.",
    )
    return found if gave_up and repeated else guessed(found)


def nodes_disagree(job: LoggedJob) -> Finding | None:
    """The roll call that the nodes never held, from what each launcher printed."""
    launches = _launchers(job)
    waited = job.log.first(*_WAITED, Kind.NCCL_RANK_TWICE, Kind.NCCL_RANKS_DIFFER)
    if len(launches) < 2 or job.own_faults or job.trained or not (waited or _all_hang(job, launches)):
        return None
    if not (found := _disagreement(job, launches)):
        return None
    return found.noting(str(waited)) if waited else guessed(found.noting("The logs end there, with no error so far."))


def _disagreement(job: LoggedJob, launches: Sequence[Launch]) -> Finding | None:
    infos = [_info(job, launch, index) for index, launch in enumerate(launches)]
    if found := _each_meets_itself(launches) or _ports_differ(launches, infos):
        return found
    conflict = next(roll_call.conflicts(RollCall(nodes=infos)), None)
    if not conflict:
        return None
    if conflict.code is Code.DUPLICATE_NODE_RANK and any(one.task is not None for one in job.log.speakers):
        conflict = conflict.noting("Under srun, $SLURM_NODEID must be expanded by each task, not by the batch script.")
    hosts = {host for hosts in job.topology.hosts.values() for host in hosts}
    return structs.replace(conflict, nodes=[node for node in conflict.nodes if node in hosts])


def _launchers(job: LoggedJob) -> list[Launch]:
    """The launches, unless they are the echoes of ranks, which rightly share a node rank."""
    launches = [launch for launch in job.topology.launches if launch.values.keys() & {"node_rank", "port"}]
    counts = [count for launch in launches if (count := launch.number("nodes"))]
    if counts and len(launches) > max(counts):
        return []
    return sorted(launches, key=lambda launch: launch.number("node_rank") != 0)


def _all_hang(job: LoggedJob, launches: Sequence[Launch]) -> bool:
    """Whether launchers on several nodes printed their settings, and then next to nothing."""
    if job.topology.ranks or any((launch.number("nodes") or 1) == 1 for launch in launches):
        return False
    return all(job.ends_on(launch.values["nodes"][1].place, _STARTING_LINES) for launch in launches)


def _each_meets_itself(launches: Sequence[Launch]) -> Finding | None:
    local = [one for one in launches if THIS_HOST.fullmatch(one.text("address")) and (one.number("nodes") or 1) > 1]
    if len(local) < 2:
        return None
    return likely(
        Code.CONFIG_INVALID,
        f"the main address is {local[0].text('address')} on several nodes, so each looks for the others on itself",
        *(launch.values["address"][1] for launch in local[:4]),
        causes=[],
        fix="Give every node the main node's name or IP address. If a script computes it, check its fallback.",
    )


def _ports_differ(launches: Sequence[Launch], infos: Sequence[NodeInfo]) -> Finding | None:
    told = [(launch, info) for launch, info in zip(launches, infos, strict=True) if launch.number("port")]
    strays = [(launch, info) for launch, info in told if launch.number("port") != told[0][0].number("port")]
    if not strays:
        return None
    (main, main_info), (stray, stray_info) = told[0], strays[0]
    return proven(
        Code.PORT_MISMATCH,
        f"{main_info.host} uses port {main.text('port')}, but {stray_info.host} uses port {stray.text('port')}",
        *(launch.values["port"][1] for launch, _ in [told[0], *strays[:4]]),
        fix=f"Use one port on every node (--main_process_port, --master_port), such as {main.text('port')}.",
    )


def _info(job: LoggedJob, launch: Launch, index: int) -> NodeInfo:
    def setting(name: str, default: int) -> Setting[int]:
        value = launch.number(name)
        return (
            Setting(default) if value is None else Setting(value, Origin("derived", str(launch.values[name][1].place)))
        )

    # A node that does not show the number of nodes agrees with the others.
    nodes = max((other.number("nodes") or 0 for other in job.topology.launches[:64]), default=0)
    ranked = "node_rank" in launch.values and launch.text("backend") in ("", "static")
    shape = Shape(
        nodes=setting("nodes", nodes or len(job.topology.launches)),
        node_rank=setting("node_rank", 0) if ranked else Setting(None),
        world=setting("world", 0) if "world" in launch.values else None,
    )
    return NodeInfo(nonce=str(index), host=job.topology.name(launch.source), shape=shape)


def _is_ip(address: str) -> bool:
    try:
        ipaddress.ip_address(address)
    except ValueError:
        return False
    return True
