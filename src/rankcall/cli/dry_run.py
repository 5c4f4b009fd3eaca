"""`--dry_run`: each setting with its origin, and what each rank would be started with."""

import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence

from rankcall.config.rank_env import rank_command, rank_environment
from rankcall.model.plan import Member, Plan, Seat
from rankcall.model.request import Elastic, OverSsh, Request, UnderSrun
from rankcall.model.secrets import redact_arguments, redact_variable
from rankcall.report.terminal import harmless, render

_AT_START = "<chosen at the start>"


def show(request: Request, environ: Mapping[str, str]) -> int:
    print(harmless("\n".join([*_settings(request), *_start(request, environ), *_ranks(request, environ)])))
    for warning in request.warnings:
        if warning.code not in request.options.policy.ignore:
            sys.stderr.write(render(warning))
    return 0


def _settings(request: Request) -> Iterator[str]:
    rows = [
        (name, _shown(name, setting.value), str(setting.origin))
        for name, setting in request.settings.items()
        if setting.given or setting.value is not False
    ]
    widths = [min(max((len(row[column]) for row in rows), default=0), 44) for column in (0, 1)]
    yield "Settings"
    yield from (f"  {name:{widths[0]}}  {value:{widths[1]}}  {origin}" for name, value, origin in rows)


def _shown(name: str, value: object) -> str:
    special = {("main_port", "0"): "any free port", ("node_rank", "None"): "dealt out at the roll call"}
    return special.get((name, str(value))) or redact_variable(name, str(value))


def _start(request: Request, environ: Mapping[str, str]) -> Iterator[str]:
    start = request.start
    if isinstance(start, OverSsh):
        yield "\nHosts, started over ssh"
        for node, host in enumerate(start.hosts):
            yield f"  node {node}  {host.name}" + (f"  ranks: {host.ranks}" if host.ranks else "")
        yield f"  forwarded: {' '.join(sorted(start.variables)) or 'no variables'}"
    elif isinstance(start, UnderSrun):
        yield f"\nStarted on each node with: srun {shlex.join(start.options)}"
    elif isinstance(start, Elastic):
        yield f"\nRun under watch: {_command(start.command, environ)}"
        yield from _variables(request.exports)


def _ranks(request: Request, environ: Mapping[str, str]) -> Iterator[str]:
    if isinstance(request.start, Elastic):
        return
    shape, node = request.shape, request.shape.node_rank.value or 0
    plan = _likely_plan(request)
    if shape.nodes.value > 1:
        yield f"\nThe ranks of node {node}, supposing {plan.world} in all; the roll call settles the numbers."
    seats = [
        Seat(node=node, local_rank=local_rank, main_address=shape.main_address.value, error_file=_AT_START)
        for local_rank in range(shape.ranks.value)
    ]
    for seat in seats:
        added = rank_environment(request, plan, seat, {})
        if added.get("MASTER_PORT") == "0":
            added["MASTER_PORT"] = _AT_START
        command = f": {_command(rank_command(request, seat), environ)}" if request.program else ""
        yield f"\nRank {plan.members[node].first_rank + seat.local_rank}{command}"
        yield from _variables(added)


def _likely_plan(request: Request) -> Plan:
    """The plan if the other nodes are like this one, or as the hostfile says."""
    counts = [request.shape.ranks.value] * request.shape.nodes.value
    if isinstance(request.start, OverSsh):
        counts = [(host.ranks or request.shape.ranks).value for host in request.start.hosts]
    members, first_rank = [], 0
    for count in counts:
        members.append(Member("", first_rank, count))
        first_rank += count
    port = request.shape.main_port.value
    return Plan(run_id=_AT_START, members=members, main_port=port, policy=request.options.policy)


def _command(words: Sequence[str], environ: Mapping[str, str]) -> str:
    return shlex.join(redact_arguments(words, environ))


def _variables(variables: Mapping[str, str]) -> Iterator[str]:
    return (f"  {name}={redact_variable(name, value)}" for name, value in sorted(variables.items()))
