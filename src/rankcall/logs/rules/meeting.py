"""Ranks or nodes that did not all meet at the main address, for a reason that the log does not prove."""

import re
from collections.abc import Sequence

from msgspec import structs

from rankcall.diagnose import fixes
from rankcall.diagnose.candidates import PEER_DIED, PREPARING, Candidate
from rankcall.diagnose.fixes import CHECK_THE_NODES as CHECK
from rankcall.diagnose.guesses import likely, proven
from rankcall.logs.model import Kind, Match
from rankcall.logs.reconstruct.job import RERUN, LoggedJob, first_timeout, places
from rankcall.logs.reconstruct.topology import LARGEST_WORLD
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import Finding
from rankcall.model.stacks import passes_through

THIS_HOST = re.compile(r"localhost|127\.[\d.]+|::1")
_DEFAULT_PORT = "29500"
_MEETS = re.compile(r"torch/distributed/elastic/|distributed_c10d\.py:init_process_group")
_SAME_PORT = Candidate(
    Code.PORT_MISMATCH,
    "the nodes were given different ports, or different main addresses",
    "Give every node the same main address and port, and the same rendezvous id.",
)
_FIREWALL = Candidate(
    Code.MAIN_UNREACHABLE,
    "a firewall, or the lack of a route, keeps a node from the main port",
    "Give every node an address of the main node that it can reach, and open the main port to them.",
)
_NOT_STARTED = Candidate(
    Code.NODE_MISSING,
    "fewer nodes or ranks were started than the job is set to have",
    "Run the launcher on every node (under Slurm, with `srun`), each with its own node rank, and make the number of "
    "nodes and the world size match what is started.",
)
_NOT_LOCAL = Candidate(
    Code.MAIN_ADDRESS_NOT_LOCAL,
    "the address is not the main node's own, so no node listens there",
    "Set the main address to the IP address of the node with rank 0; on one node, to 127.0.0.1. With the c10d "
    "rendezvous, that node must know the address as its own, or be given `--rdzv_conf is_host=1`.",
)
_NOT_LISTENING = Candidate(
    Code.RANK_CRASHED,
    "rank 0, or its launcher, had died or had not yet come to open the port",
    "Check that rank 0 is running, and read its output for an earlier error.",
)
_SAME_NODE_RANK = Candidate(
    Code.DUPLICATE_NODE_RANK,
    "two nodes were given the same node rank",
    "Give each node its own --node_rank (machine_rank). Under srun, each task must expand $SLURM_NODEID itself.",
)
_OWN_ADDRESS = Candidate(
    Code.CONFIG_INVALID,
    "the job has several nodes, and this one was left with the default main address",
    "Give every node the main node's name or IP address (--master_addr, --main_process_ip).",
)
_OTHER_GROUPS = Candidate(
    Code.COLLECTIVE_MISMATCH,
    "the ranks create different process groups",
    "Call `new_group` on every rank, in the same order, also on ranks that are not its members.",
)
_RESTARTED = Candidate(
    Code.STALE_STATE,
    "the launcher restarted the ranks after an earlier failure, and the store still counts the old ones",
    "Look for the first attempt's error, further up. `--max_restarts=0` makes the job stop at it.",
)
NEVER_MET = [_NOT_STARTED, _FIREWALL, _SAME_PORT, PEER_DIED, PREPARING]


def nodes_never_met(job: LoggedJob) -> Finding | None:
    if job.own_faults or (job.trained and not job.raised_with(Kind.CLIENTS_MISSING, Kind.DIAL_FAILED)):
        return None
    dials = job.log.all(Kind.DIAL_FAILED)
    waited = job.log.first(Kind.CLIENTS_MISSING, Kind.BARRIER_SHORT)
    if dials and (job.failed or job.ends_on(dials[-1].place)):
        return _unreachable(job, dials, waited)
    waiting = [one for one in job.log.all(Kind.BARRIER_WAITING) if job.ends_on(one.place)]
    if waiting and not waited and _is_overfull(waiting[-1]):  # torch waits for the exact number, so this never ends.
        return _too_many_joined(waiting[-1])
    if len(waiting) > 1 and not waited:  # torch repeats the line every 10 s, also while a slow rank is on its way.
        summary = f"the log ends with only {waiting[-1]['joined']} of {waiting[-1]['wanted']} ranks joined"
        return _never_joined(job, summary, waiting[-1], [_NOT_STARTED, PEER_DIED, PREPARING])
    if found := _lightning_waits(job):
        return found
    if not job.failed:
        return None
    if waited and (waited.number("group") or 0) > 1:  # All ranks had met for the first group.
        summary = f"only {waited['joined']} of {waited['wanted']} ranks came to create process group {waited['group']}"
        return likely(Code.RANK_STUCK, summary, waited, causes=[PREPARING, PEER_DIED, _OTHER_GROUPS], fix=RERUN)
    if waited and _is_overfull(waited):
        return _too_many_joined(waited)
    if waited and (found := _too_few_started(job, waited)):
        return found
    keys = [one for one in job.log.all(Kind.KEYS_MISSING) if "torchelastic/" in one["keys"] or _in_meeting(job, one)]
    # Node 0 gets as far as the role_info keys only once the full number of launchers has connected.
    if not waited and (roles := next((one for one in keys if "role_info/0, " in one["keys"]), None)):
        causes = [
            _SAME_NODE_RANK,
            Candidate(Code.CONFIG_MISMATCH, "a node rank is out of range, or the nodes differ in --nnodes"),
        ]
        summary = "every launcher connected, but one node rank was never claimed"
        return likely(Code.DUPLICATE_NODE_RANK, summary, roles, causes=causes, fix=CHECK)
    if one := waited or job.log.first(Kind.RENDEZVOUS_TIMEOUT) or next(iter(keys), None):
        count = f"only {one['joined']} of {one['wanted']} joined" if one["joined"] else "not every node joined"
        return _never_joined(job, f"{count} before the timeout", one, NEVER_MET)
    if lost := job.raised_with(Kind.RENDEZVOUS_LOST):
        causes = [_NOT_LOCAL, _FIREWALL, _SAME_PORT, PEER_DIED]
        return likely(
            Code.MAIN_UNREACHABLE, "a launcher cannot reach the rendezvous", lost[0], causes=causes, fix=CHECK
        )
    return None


def _is_overfull(count: Match) -> bool:
    return int(count["joined"]) > int(count["wanted"])


def _too_many_joined(count: Match) -> Finding:
    summary = f"{count['joined']} processes joined a job of {count['wanted']}"
    causes = [
        Candidate(Code.CONFIG_MISMATCH, "more ranks were started than the world size says", "Make the two agree."),
        Candidate(Code.STALE_STATE, "ranks of an earlier job still use the same port", fixes.ANOTHER_PORT),
    ]
    restarted = int(count["joined"]) % max(1, int(count["wanted"])) == 0
    causes = [_RESTARTED, *causes] if restarted else [*causes, _RESTARTED]
    return likely(causes[0].code, summary, count, causes=causes, fix=CHECK)


def _never_joined(job: LoggedJob, summary: str, one: Match, causes: Sequence[Candidate]) -> Finding:
    """Names the missing ranks if the log holds a line of every rank that did join, or of nearly every one."""
    lines = job.log.all(Kind.BARRIER_WAITING, Kind.BARRIER_SHORT)
    came = {int(line["rank"]) for line in lines if line["rank"] and line["group"] == one["group"]}
    unheard = (one.number("joined") or 0) - len(came)  # Ranks that joined, and whose line is not here.
    if not came or not 0 <= unheard <= len(came) // 10:
        return likely(Code.NODE_MISSING, summary, one, causes=causes, fix=CHECK)
    missing = [rank for rank in range(min(int(one["wanted"]), LARGEST_WORLD)) if rank not in came]
    who = f"{len(missing) - unheard} of " * bool(unheard) + words.ranks(missing)
    held_up = Candidate(
        Code.RANK_STUCK,
        f"{who} died, or got held up, before `init_process_group`",
        f"Read the output of {words.ranks(missing)} for an error. If there is none, see whether the process runs, and "
        "where (`py-spy dump`).",
    )
    others = [cause for cause in causes if cause is not PEER_DIED]
    # A node that never started would more often leave a large share of the ranks missing.
    alone = len(missing) == 1 and len(came) > 1
    causes = [held_up, *others] if alone or len(missing) <= len(came) // 10 else [*others[:1], held_up, *others[1:]]
    found = likely(Code.NODE_MISSING, f"{summary}: {who} did not", one, causes=causes, fix=CHECK)
    return structs.replace(found, ranks=[] if unheard else missing)


def _lightning_waits(job: LoggedJob) -> Finding | None:
    """Each rank of Lightning's prints a line before it joins, and the next once all have."""
    joining = job.log.all(Kind.JOINING)
    if not joining or job.log.first(Kind.JOINED) or first_timeout(job) or not job.ends_on(joining[-1].place, 3):
        return None
    count, wanted = len({one["rank"] for one in joining}), int(joining[-1]["wanted"])
    if count >= wanted or (job.failed and not job.log.first(Kind.CANCELLED, Kind.SIGNALLED)):
        return None
    fix = "Under Slurm, start the script with `srun`, and make --ntasks-per-node equal Lightning's `devices`."
    causes = [_NOT_STARTED._replace(fix=fix), *NEVER_MET[1:]]
    summary = f"the log ends with only {count} of {wanted} ranks started, and those wait for the rest"
    return likely(Code.NODE_MISSING, summary, joining[-1], causes=causes, fix=CHECK)


def _too_few_started(job: LoggedJob, waited: Match) -> Finding | None:
    """Every node is here, and all the ranks that they started have joined."""
    launches = [launch for launch in job.topology.launches if launch.number("ranks")]
    started = sum(launch.number("ranks") or 0 for launch in launches)
    if {launch.number("nodes") for launch in launches} != {len(launches)} or started != waited.number("joined"):
        return None
    return proven(
        Code.CONFIG_MISMATCH,
        f"the nodes started {started} ranks in all, but the ranks wait for {waited['wanted']}",
        *(launch.values["ranks"][1] for launch in launches[:4]),
        waited,
        fix="Make the total (num_processes, WORLD_SIZE) the sum of the nodes' ranks. For unequal nodes, leave "
        "it out and use --nproc_per_node.",
    )


def _in_meeting(job: LoggedJob, one: Match) -> bool:
    return any(trace.place == one.place and passes_through(trace.stack[:4], _MEETS) for trace in job.log.traces[:256])


def _unreachable(job: LoggedJob, dials: Sequence[Match], waited: Match | None) -> Finding:
    one = next((dial for dial in reversed(dials) if dial["address"]), dials[0])
    if one["address"].isdecimal():
        summary = f"the main node's name, {one['address']}, has only digits, and is taken for an IP address"
        fix = "Give the main node's real IP address (--master_addr); on one node, 127.0.0.1. Or rename the host."
        return proven(Code.NAME_UNRESOLVABLE, summary, one, fix=fix)
    if one["port"] == "0":
        fix = "Give the job a free port by its number (--master_port, --main_process_port)."
        return proven(Code.CONFIG_INVALID, "the ranks dial port 0, at which nothing can listen", one, fix=fix)
    where = words.endpoint(one["address"], int(one["port"])) if one["address"] else "the main address"
    sources = {dial.place.source for dial in dials}
    main_dialled = any(job.topology.setting(source, "node_rank") == 0 for source in sources)
    everyone = len(sources) > 1 and job.topology.setting(one.place.source, "nodes") == len(sources)
    if (main_dialled or everyone) and not waited:
        summary = f"no node can reach {where}, not even the main node"
        return likely(Code.MAIN_ADDRESS_NOT_LOCAL, summary, one, causes=[_NOT_LOCAL, _FIREWALL], fix=CHECK)
    causes = [_FIREWALL, _SAME_PORT]
    if not waited:
        causes += [_NOT_LOCAL, _NOT_STARTED, _NOT_LISTENING]
    if THIS_HOST.fullmatch(one["address"]):
        causes = [_OWN_ADDRESS, _NOT_LISTENING, _NOT_STARTED, _SAME_PORT, PREPARING]
        if one["port"] != _DEFAULT_PORT and not job.topology.several_nodes:  # Someone chose it, as for one node.
            causes[:2] = [_NOT_LISTENING, _OWN_ADDRESS]
    main = f"the main node at {where}" if one["address"] else "the main node"
    summary = f"{job.topology.host(one.place.source) or 'a node'} cannot reach {main}"
    here = THIS_HOST.fullmatch(one["address"]) and "That address is each host's own: it is right on one node only."
    found = likely(Code.MAIN_UNREACHABLE, summary, one, waited, here, causes=causes, fix=CHECK)
    return structs.replace(found, locations=places(job.snapshot.ranks))
