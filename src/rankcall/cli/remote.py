"""A launch command that is no agent itself: it starts agents over ssh or with srun, or hands over to torchelastic."""

import asyncio
import os
import socket
import sys
from collections.abc import Mapping, Sequence

from rankcall.agent.journal import Journal
from rankcall.agent.main import open_journal
from rankcall.diagnose import agent_faults
from rankcall.model.finding import Refusal
from rankcall.model.request import Elastic, OverSsh, Request, UnderSrun
from rankcall.model.words import counted, listing
from rankcall.report.terminal import render


def start(request: Request, arguments: Sequence[str], environ: Mapping[str, str]) -> int:
    """`arguments` is this command line after `rankcall`, which each host reads again."""
    match request.start:
        case UnderSrun():
            from rankcall.remote.srun import become_srun

            become_srun(request, request.start, arguments, environ)
        case Elastic(command):
            from rankcall.cli.watch import watch

            sys.stderr.writelines(map(render, request.warnings))
            return watch(request.options, command, {**environ, **request.exports})
        case OverSsh():
            journal = open_journal(request.options, {**environ, **request.start.variables}, "starter", list(arguments))
            journal.note(request.warnings)
            status = asyncio.run(_over_ssh(request, request.start, arguments, journal))
            journal.close(status)
            return status
    raise ValueError("the request starts nothing elsewhere")


async def _over_ssh(request: Request, how: OverSsh, arguments: Sequence[str], journal: Journal) -> int:
    from rankcall.remote.ssh.start import SshStart

    journal.tell(f"starting {counted(len(how.hosts), 'host')} over ssh: {listing([host.name for host in how.hosts])}")
    ssh = SshStart(request, how, journal.note)
    try:
        outcome = await ssh.run(arguments, os.fspath(journal.folder.path))
    except Refusal as refusal:
        journal.fail(refusal.finding)
        return refusal.status
    journal.alerts.muted = True  # The agents send the job's messages.
    if outcome and not (outcome.status and ssh.interrupt.done()):
        journal.adopt(outcome.report)
        return outcome.status
    # Each agent takes itself for the interrupted one.
    journal.fail(agent_faults.interrupted(socket.gethostname(), ssh.interrupt.result().name))
    return 128 + ssh.interrupt.result()
