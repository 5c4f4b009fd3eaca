"""`rankcall launch`, and the same under the names of the three launchers."""

import os
from functools import partial

from rankcall.agent import main
from rankcall.agent.node import train
from rankcall.config.reader import read_request
from rankcall.config.sources.refused_command import peek_run_dir
from rankcall.model.finding import Refusal
from rankcall.model.request import Dialect, Options
from rankcall.record.folder import REFUSED


def start(dialect: Dialect, argv: list[str], work: main.Work = train, command: str | None = None) -> int:
    """`command` names one that takes the flags of `launch` and needs no script, such as `check`."""
    environ = dict(os.environ)
    try:
        request = read_request(
            dialect, argv, environ, _count_devices, needs_program=not command, prog=command and f"rankcall {command}"
        )
    except Refusal as refusal:
        options = Options(run_dir=peek_run_dir(argv, environ), on_finding=environ.get("RANKCALL_ON_FINDING"))
        journal = main.open_journal(options, environ, REFUSED, argv)
        journal.fail(refusal.finding)
        journal.close(refusal.status)
        return refusal.status
    if request.options.dry_run:
        from rankcall.cli import dry_run

        return dry_run.show(request, environ)
    if request.start:
        from rankcall.cli import remote

        words = ["accelerate", "launch"] if dialect == "accelerate" else [command or dialect]
        return remote.start(request, [*words, *argv], environ)
    return main.run(request, environ, work)


def _count_devices(python: str) -> int:
    from rankcall.collect.gpu.count import count_devices

    return count_devices(python, os.environ)


launch = partial(start, "launch")
accelerate = partial(start, "accelerate")
torchrun = partial(start, "torchrun")
deepspeed = partial(start, "deepspeed")
