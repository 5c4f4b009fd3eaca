"""An agent from its request to its exit status."""

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

from rankcall.agent.journal import Journal
from rankcall.agent.node import Launcher
from rankcall.agent.reaper.client import DeathReport, ReaperClient
from rankcall.agent.rendezvous.join import Joiner, Membership
from rankcall.agent.rendezvous.node_info import new_node_info, without_secrets
from rankcall.agent.rendezvous.session import Session
from rankcall.agent.signals import Signals
from rankcall.agent.status_server import serve_status
from rankcall.agent.tempdir import private_folder
from rankcall.agent.workers.attempt import Site
from rankcall.diagnose import agent_faults
from rankcall.model import words
from rankcall.model.finding import Finding, Refusal
from rankcall.model.request import Options, Request
from rankcall.model.secrets import secret_arguments
from rankcall.record import history
from rankcall.record.folder import RunFolder, node_role
from rankcall.wire import handshake
from rankcall.wire.descriptors import allow_files

Work = Callable[[Launcher], Awaitable[Finding | None]]

SPARE_FILES = 256


def open_journal(
    options: Options, environ: Mapping[str, str], role: str, arguments: list[str], program: str = ""
) -> Journal:
    """`role` names this launcher's subfolder. The secrets in `environ` and `arguments` are kept out of the journal."""
    path = Path(options.run_dir).absolute() if options.run_dir else history.new_path(environ)
    folder = RunFolder.on_this_host(path, role)
    notify = {f"webhook_{number}": url for number, url in enumerate(options.notify)}
    journal = Journal(folder, {**environ, **secret_arguments(arguments), **notify}, options)
    journal.open(lambda: history.enter(path, environ), program or history.program_of(arguments))
    return journal


def run(request: Request, environ: Mapping[str, str], work: Work) -> int:
    """Joins the job, does `work`, which returns the cause of a failure, and gives the exit status."""
    role = node_role(request.shape.node_rank.value)
    arguments = list(request.program.arguments) if request.program else []
    program = os.path.basename(request.program.target) if request.program else ""
    journal = open_journal(request.options, {**environ, **request.exports}, role, arguments, program)
    journal.alerts.node = request.shape.node_rank.value
    journal.note(request.warnings)
    if os.path.dirname(request.python.value) != os.path.dirname(sys.executable):
        journal.tell(f"the ranks run on {request.python}")
    status = asyncio.run(_join_and_work(request, environ, journal, work))
    journal.close(status, show_cause=status != 1 or not journal.ignores_cause)
    return status


async def _join_and_work(request: Request, environ: Mapping[str, str], journal: Journal, work: Work) -> int:
    interrupts = Signals(request.signals)
    shape = without_secrets(request.shape, journal.secrets)
    info = new_node_info(shape, request.options.policy, request.options.job_id, request.program)
    if (nodes := request.shape.nodes.value) > 1:
        allow_files(2 * nodes + SPARE_FILES)  # The coordinator holds a socket for each node.

    def waiting(notices: list[Finding]) -> None:
        from rankcall.preflight.run import before_roll_call

        journal.note(before_roll_call(request, environ, info.host))
        journal.note(notices)

    joiner = Joiner(info, handshake.token_from(environ.get(handshake.TOKEN)), waiting, journal.events.recorder())
    status = 1
    async with contextlib.AsyncExitStack() as undo:
        undo.push_async_callback(joiner.close)
        try:
            membership = await joiner.join(request.options.join_timeout, interrupts.first)
            site = await _prepare_site(request, environ, journal, interrupts, joiner, membership, undo)
            cause = await _contained(work, site)
        except Refusal as refusal:
            cause, status = refusal.finding, refusal.status
        if not cause:
            return 0
        journal.fail(cause)
    return 128 + interrupts.first.result() if interrupts.first.done() else status


async def _contained(work: Work, site: Site) -> Finding | None:
    """A bug of ours that has cost this node its ranks must not leave the other nodes waiting."""
    try:
        return await work(Launcher(site))
    except Refusal:
        raise
    except Exception as error:
        site.session.leave(agent_faults.own_failure(site.session.member.host, error))
        return (await site.session.ended).cause


async def _prepare_site(
    request: Request,
    environ: Mapping[str, str],
    journal: Journal,
    interrupts: Signals,
    joiner: Joiner,
    membership: Membership,
    undo: contextlib.AsyncExitStack,
) -> Site:
    plan = membership.plan
    journal.ignore = plan.policy.ignore
    journal.keep("plan.json", plan)
    if len(plan.members) > 1:
        size = f"{words.counted(len(plan.members), 'node')}, {words.counted(plan.world, 'rank')}"
        journal.tell(f"{size}; this is node {membership.node}, with {words.ranks(plan.members[membership.node].ranks)}")
    session = Session(membership, journal)
    undo.push_async_callback(session.close)

    def pass_on(received: "asyncio.Future[signal.Signals]") -> None:
        session.leave(agent_faults.interrupted(session.member.host, received.result().name), received.result().name)

    interrupts.first.add_done_callback(pass_on)
    reaper = ReaperClient(_death_report(request, journal, joiner, membership), request.shutdown_timeout)
    undo.callback(reaper.close)
    scratch = undo.enter_context(private_folder())
    reaper.remove_later(os.fspath(scratch))
    await undo.enter_async_context(serve_status(scratch, session.member.host, journal, session.status))
    if joiner.listener and not request.agent_store:
        joiner.listener.close()  # Rank 0 hosts the store.
    return Site(
        request, environ, session, interrupts, reaper, scratch, joiner.listener if request.agent_store else None
    )


def _death_report(request: Request, journal: Journal, joiner: Joiner, membership: Membership) -> DeathReport:
    member, control = membership.plan.members[membership.node], joiner.coordinator and joiner.coordinator.control
    return DeathReport(
        cause=agent_faults.died(member.host, member.ranks),
        run_dir=os.fspath(journal.folder.path),
        node_name=journal.folder.own.name,
        options=request.options,
        node=membership.node,
        nodes=len(membership.plan.members),
        key=membership.key,
        main_address=membership.link.peer,
        control_port=membership.plan.control_port,
        control_descriptor=control.fileno() if control else None,
    )
