"""`rankcall watch [flags] -- COMMAND`."""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence

from rankcall.agent.journal import Journal
from rankcall.agent.main import open_journal
from rankcall.agent.watch.watcher import Watcher
from rankcall.config.resolve.options import read_options
from rankcall.diagnose import agent_faults
from rankcall.model.codes import Code
from rankcall.model.finding import Finding, Refusal
from rankcall.model.request import Options


def main(argv: list[str]) -> int:
    options, command = read_options(argv, os.environ, "rankcall watch")
    if not command:
        fix = "Name it after two dashes: rankcall watch -- torchrun --nproc_per_node 2 train.py"
        raise Refusal(Finding(code=Code.CONFIG_INVALID, summary="rankcall watch was given no command", fix=fix))
    return watch(options, command, os.environ)


def watch(
    options: Options,
    command: Sequence[str],
    environ: Mapping[str, str],
    took_over: Callable[[Journal], bool] = lambda journal: False,
) -> int:
    """`took_over` says whether the command handed its ranks to another rankcall, whose findings it then adopts."""
    journal = open_journal(options, environ, "watch", list(command))
    watcher = Watcher(options, journal)
    try:
        code = asyncio.run(watcher.run(command, {**environ, "RANKCALL_RUN_DIR": os.fspath(journal.folder.path)}))
        journal.alerts.muted = took_over(journal)
        if not journal.alerts.muted and not watcher.attempts:
            journal.note([agent_faults.nothing_watched(command[0])])
        if code:
            journal.fail(agent_faults.failed_unexplained(watcher.host, command[0], code))
        else:
            journal.retry(max(0, watcher.attempts - 1), restarts=False)  # Whatever went wrong, the command got over it.
        status = code if code >= 0 else 128 - code
    except Refusal as refusal:
        status = refusal.status
        journal.fail(refusal.finding)
    journal.close(status, show_cause=not journal.ignores_cause, quiet_since_shown=watcher.quiet_since_cause)
    return status
