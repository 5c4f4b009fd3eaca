"""One start of this node's ranks: start them, watch them, and stop them when the coordinator says so."""

import contextlib
import logging
import os
import signal
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from rankcall.agent.monitor.hub import ProbeHub
from rankcall.agent.reaper.client import ReaperClient
from rankcall.agent.rendezvous.session import Session
from rankcall.agent.signals import WARNINGS, Signals
from rankcall.agent.workers.output import Output
from rankcall.agent.workers.processes import RankProcesses
from rankcall.agent.workers.store_host import StoreHost
from rankcall.collect.host.after_exit import ExitDiagnostics
from rankcall.config.rank_env import rank_environment
from rankcall.diagnose import agent_faults
from rankcall.model import words
from rankcall.model.failures import Ending
from rankcall.model.finding import Finding
from rankcall.model.plan import Seat
from rankcall.model.request import Request
from rankcall.wire.background import first_of, in_thread
from rankcall.wire.handshake import TOKEN
from rankcall.wire.messages import Failing, Stop

log = logging.getLogger(__name__)

VERDICT_WAIT = 2.0  # After the last rank has failed, before its helpers are told to end.
QUIET_WAIT = 3.0  # A longer wait for ranks or nodes is announced.


@dataclass(frozen=True)
class Site:
    """What all attempts of one agent share."""

    request: Request
    environ: Mapping[str, str]
    session: Session
    interrupts: Signals
    reaper: ReaperClient
    scratch: Path  # A private folder that goes when the agent does.
    listener: socket.socket | None  # The main port, on the node that hosts the store.


class RankAttempt:
    """It is also the listener of its ranks' probes."""

    def __init__(self, site: Site, last: bool) -> None:
        """`last`: no attempt is meant to follow, so a failure is the run's."""
        self._site, self._session, self._last = site, site.session, last
        self._journal, self._host = site.session.journal, site.session.member.host
        self._hub = ProbeHub(self._host, site.request.options, self, self._journal.folder.own)
        self._processes = RankProcesses(site.reaper, self._rank_ended)
        self._output = Output(site.request.logs, self._log_folder(), site.session.attempt)
        self._exit_diagnostics = ExitDiagnostics()
        self._store: StoreHost | None = None
        self._failing: set[int] = set()

    async def run(self, command: Callable[[Seat], Sequence[str]], variables: Mapping[str, str]) -> Stop | None:
        """Returns what stopped the attempt, or None if every rank succeeded."""
        site, session = self._site, self._session
        async with contextlib.AsyncExitStack() as undo:
            await self._hub.open()
            undo.push_async_callback(self._hub.close)
            if self._hub.folder:
                site.reaper.remove_later(os.fspath(self._hub.folder))
            if site.listener:
                environ = {**site.environ, **site.request.exports}
                self._store = StoreHost(site.listener, site.request.python.value, environ, site.reaper, self._no_store)
                undo.push_async_callback(self._store.close)
            session.watched = self._hub
            undo.callback(setattr, session, "watched", None)
            try:
                self._start(command, variables)
                await self._await_ranks()
            except Exception:
                await self._end_ranks(signal.SIGTERM, "rankcall itself has failed")
                raise
            finally:
                await self._processes.close()
            await session.finish(await self._hub.snapshot())
            await self._wait_for_others()
            await in_thread(lambda: self._output.drain(QUIET_WAIT))
        return session.stopped.result() if session.stopped.done() else None

    def torch_imported(self) -> None:
        if self._store:
            self._store.torch_imported()

    def rank_raised(self, rank: int) -> None:
        if rank not in self._failing:
            self._failing.add(rank)
            self._session.send(Failing(self._session.attempt, rank))

    def notice(self, finding: Finding) -> None:
        self._session.publish(finding)

    def rank_appeared(self, rank: int, world: int, attempt: int) -> None:
        """We started it."""

    def rank_vanished(self, rank: int) -> None:
        """Its exit status says more."""

    def _start(self, command: Callable[[Seat], Sequence[str]], variables: Mapping[str, str]) -> None:
        site, session = self._site, self._session
        for local_rank, rank in enumerate(session.member.ranks):
            error_file = site.scratch / f"error-{session.attempt}-{local_rank}.json"
            seat = Seat(
                node=session.node,
                local_rank=local_rank,
                main_address=session.main_address,
                attempt=session.attempt,
                error_file=os.fspath(self._output.error_file(local_rank) or error_file),
            )
            env = {**rank_environment(site.request, session.plan, seat, site.environ), **variables}
            env.pop(TOKEN, None)
            if site.request.protocol == "plain":
                env["RANKCALL_PROBE_PARENT"] = str(os.getpid())
            argv = command(seat)
            with contextlib.ExitStack() as files:
                try:
                    streams = files.enter_context(self._output.streams(local_rank, rank))
                except OSError as error:
                    summary, streams = f"{self._host} cannot write its ranks' logs; they go to the screen", {}
                    self.notice(agent_faults.degraded(summary, str(error), fix="Choose another log folder."))
                try:
                    self._hub.adopt(rank, self._processes.start(rank, argv, self._hub.environment(env), streams))
                except OSError as error:
                    return session.leave(agent_faults.cannot_start(self._host, argv[0], error.strerror or str(error)))

    def _rank_ended(self, rank: int, pid: int, ending: Ending) -> None:
        own_failure = ending.failed and not ending.ours
        self._hub.ended(
            rank, structs.replace(ending, clues=self._exit_diagnostics.clues(pid)) if own_failure else ending
        )
        if own_failure:
            self.rank_raised(rank)

    def _no_store(self, python: str, reason: str) -> None:
        self._session.leave(agent_faults.no_store(self._host, python, reason))

    async def _await_ranks(self) -> None:
        """Waits until the ranks have ended, by themselves or because the job stops."""
        session, processes = self._session, self._processes
        await first_of(processes.done, session.stopped)
        if processes.failed:  # A signal to the whole job may have ended a shell, whose script is still saving.
            await first_of(processes.emptied, session.stopped, timeout=VERDICT_WAIT)
        stop = session.stopped.result() if session.stopped.done() else None
        if stop:
            log.debug("told to stop: %s, with %s", stop.cause.code.value, stop.signal or "no signal")
            self._record(stop)
        if stop and not stop.signal:  # The user ignores this cause.
            await first_of(processes.done, session.ended)
            stop = session.ended.result() if session.ended.done() else None
        if stop:
            await self._end_ranks(self._signal_for(stop), stop.cause.summary)
        elif processes.failed:
            await self._end_ranks(signal.SIGTERM, "a rank has failed")
        else:
            processes.release_helpers()

    def _signal_for(self, stop: Stop) -> signal.Signals | None:
        """A scheduler's warning has reached the ranks already. A second signal could break the save that it began."""
        number = signal.Signals[stop.signal]
        if number not in WARNINGS or stop.signal in self._site.request.signals:
            return number
        return None if self._processes.handles(number) else signal.SIGTERM

    async def _end_ranks(self, number: signal.Signals | None, reason: str) -> None:
        """Gives the ranks and their helpers their grace period."""
        processes, grace, hurry = self._processes, self._site.request.shutdown_timeout, self._site.interrupts.insistent
        if processes.is_empty:
            return
        # A rank that has raised is on its way out, and its exit handlers may still be saving something.
        processes.begin_grace(number, spared=self._failing)
        await first_of(processes.emptied, hurry, timeout=min(QUIET_WAIT, grace))
        if not processes.is_empty and not hurry.done() and grace > QUIET_WAIT:
            self._journal.tell(f"{reason}; the ranks have {words.duration(grace)} to end")
            await first_of(processes.emptied, hurry, timeout=grace - QUIET_WAIT)

    async def _wait_for_others(self) -> None:
        """The store must outlast every node's ranks, and another node's failure is this node's too."""
        session, must_stay = self._session, self._store is not None or not self._last
        limit = self._site.request.exit_barrier_timeout
        if not session.stopped.done():
            if self._last and not self._store:
                self._site.reaper.cancel_death_report()
            await first_of(session.over, session.stopped, timeout=QUIET_WAIT)
        if not (session.over.done() or session.stopped.done()):
            if not self._failing:
                self._journal.tell(f"the ranks on {self._host} are done; waiting for the other nodes")
            await first_of(session.over, session.stopped, timeout=None if must_stay else limit)
        if session.stopped.done():
            self._record(session.stopped.result())
            if self._store and len(session.plan.members) > 1:
                grace = self._site.request.shutdown_timeout + QUIET_WAIT
                timeout = grace if session.stopped.result().signal else None
                await first_of(session.over, self._site.interrupts.insistent, timeout=timeout)

    def _record(self, stop: Stop) -> None:
        if stop.final or self._last:
            self._journal.fail(stop.cause)

    def _log_folder(self) -> Path:
        logs, session = self._site.request.logs, self._session
        if logs.folder is None:
            return session.journal.folder.own / "logs" / session.plan.run_id
        job = self._site.request.exports.get("TORCHELASTIC_RUN_ID")  # torchrun's folder starts with it.
        name = "_".join(filter(None, [job, session.plan.run_id, f"node{session.node}"]))
        return Path(logs.folder) if logs.layout == "deepspeed" else Path(logs.folder, name)
