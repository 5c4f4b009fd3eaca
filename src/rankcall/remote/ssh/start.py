"""Starts an agent on every host with the system's ssh: on all of them, or on none."""

import asyncio
import contextlib
import ipaddress
import logging
import secrets
import signal
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import rankcall
from rankcall.config.settings import derived
from rankcall.config.sources.ssh_assignment import Assignment
from rankcall.model.codes import Code
from rankcall.model.finding import Finding, Refusal, Report
from rankcall.model.request import OverSsh, Request
from rankcall.model.setting import Setting
from rankcall.remote.command import move_secrets_to_variables
from rankcall.remote.ssh import failures
from rankcall.remote.ssh.connection import Connection
from rankcall.remote.ssh.protocol import Orders
from rankcall.wire.descriptors import allow_files, write_or_drop
from rankcall.wire.handshake import TOKEN

log = logging.getLogger(__name__)

NOTICE_AFTER = 4.0
TIMEOUT = 120.0  # For a login and a first import from a busy network file system.
STRAGGLERS = 2.0  # After one host has failed to start, so that the message can name all that do.
VERDICT = 10.0  # For agents to stop by themselves after one has failed.
REFUSED = 2  # An agent's status when it never joined, so that the others cannot hear of it.


class Outcome(NamedTuple):
    status: int
    report: Report


class SshStart:
    def __init__(self, request: Request, start: OverSsh, note: Callable[[Iterable[Finding]], None]) -> None:
        """Must be made inside the event loop. `note` shows what is worth saying on the way."""
        self._request, self._start, self._note = request, start, note
        self._loop = asyncio.get_running_loop()
        self._screen = ThreadPoolExecutor(1)  # A paused terminal holds the output back, but never a signal.
        self._connections = [Connection(host.name, self._show) for host in start.hosts]
        self._runs: dict[asyncio.Future[int], Connection] = {}
        self.interrupt: asyncio.Future[signal.Signals] = self._loop.create_future()

    async def run(self, arguments: Sequence[str], run_dir: str) -> Outcome | None:
        """None if a signal came before the agents were started. Raises Refusal if a host cannot be."""
        allow_files(8 * len(self._connections) + 256)  # Each connection holds three pipes.
        for number in {signal.SIGINT, signal.SIGTERM, *(signal.Signals[name] for name in self._request.signals)}:
            if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                self._loop.add_signal_handler(number, self._pass_on, number)
        self._runs = {asyncio.ensure_future(each.run(self._start)): each for each in self._connections}
        try:
            if not await self._connect():
                return None
            self._give_orders(arguments, run_dir)
            return await self._follow()
        finally:
            for run in self._runs:
                run.cancel()
            await asyncio.gather(*self._runs, return_exceptions=True)
            self._screen.shutdown()

    def _show(self, descriptor: int, data: bytes) -> "asyncio.Future[None]":
        return self._loop.run_in_executor(self._screen, write_or_drop, descriptor, data)

    def _pass_on(self, number: signal.Signals) -> None:
        if self.interrupt.done() or all(each.ready.done() for each in self._connections):
            for connection in self._connections:
                connection.signal(number.name)
        if not self.interrupt.done():
            self.interrupt.set_result(number)

    async def _connect(self) -> bool:
        began = self._loop.time()
        timeout = min(TIMEOUT, self._request.options.join_timeout)
        deadline, notice = began + timeout, began + NOTICE_AFTER
        while not self.interrupt.done():
            waiting = {run: each for run, each in self._runs.items() if not (run.done() or each.ready.done())}
            now = self._loop.time()
            failed = [finding for run in self._runs if (finding := self._start_failure(run))]
            if failed:
                deadline = min(deadline, now + STRAGGLERS)
            if not waiting or now >= deadline:
                failed = failed or [
                    failures.silent(each.host, timeout, list(each.printed)) for each in waiting.values()
                ]
                if failed:
                    raise Refusal(failures.together(failed))
                return True
            if now >= notice:
                self._note([failures.still_waiting([each.host for each in waiting.values()])])
                notice = deadline
            events: list[asyncio.Future[Any]] = [self.interrupt, *waiting, *(each.ready for each in waiting.values())]
            await asyncio.wait(events, timeout=min(deadline, notice) - now, return_when=asyncio.FIRST_COMPLETED)
        return False

    def _start_failure(self, run: "asyncio.Future[int]") -> Finding | None:
        each = self._runs[run]
        if run.done():
            if isinstance(error := run.exception(), OSError):
                return failures.no_client(each.host, error)
            return failures.not_started(each.host, run.result(), each.lacking, list(each.printed))
        if each.ready.done() and each.ready.result().version != rankcall.__version__:
            return failures.other_version(each.host, each.ready.result().version)
        return None

    def _give_orders(self, arguments: Sequence[str], run_dir: str) -> None:
        request, start = self._request, self._start
        arguments, secret_flags = move_secrets_to_variables(request, arguments)
        common = {"RANKCALL_PYTHON": request.python.value, **start.variables, **secret_flags}
        common[TOKEN] = common.get(TOKEN) or secrets.token_urlsafe(32)
        seen = [each.ready.result().connection for each in self._connections]
        address = start.main_address or main_address(seen) or request.shape.main_address
        for node_rank, (host, connection) in enumerate(zip(start.hosts, self._connections, strict=True)):
            assignment = Assignment(
                host=host,
                node_rank=node_rank,
                nodes=request.shape.nodes,
                main_address=address,
                main_port=request.shape.main_port,
                config=start.config,
                said=[warning.summary for warning in request.warnings],
            )
            log.debug("%s answered over ssh, and becomes node %d", host.name, node_rank)
            variables = common | assignment.as_variable()
            connection.order(Orders(list(arguments), variables, list(start.expanded), node_rank, run_dir))

    async def _follow(self) -> Outcome:
        """Waits for all agents. The first to fail has the cause; the others then only learn of it."""
        pending, first = set(self._runs), None
        while pending and not first:
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            first = next((outcome for outcome in map(self._outcome, done) if outcome.status), None)
        if first and pending:
            _, pending = await asyncio.wait(pending, timeout=0 if first.status == REFUSED else VERDICT)
        if pending:
            for run in pending:
                self._runs[run].hang_up()
            # The connection to a host that has lost power would stay open for hours.
            if not (first and first.report.findings[0].code is Code.NODE_LOST):
                await asyncio.wait(pending, timeout=self._request.shutdown_timeout + VERDICT)
        return first or self._outcome(next(iter(self._runs)))

    def _outcome(self, run: "asyncio.Future[int]") -> Outcome:
        each = self._runs[run]
        if not each.ended.done():
            return Outcome(1, Report(findings=[failures.lost(each.host, run.result(), list(each.printed))]))
        status, report = each.ended.result().status, each.ended.result().report or Report()
        if status and not any(finding.is_error for finding in report.findings):
            report.findings.insert(0, failures.unexplained(each.host, status))
        return Outcome(status if status in (0, REFUSED) else 1, report)


def main_address(connections: Sequence[str]) -> Setting[str] | None:
    """From each host's SSH_CONNECTION, since a hostfile may hold ssh aliases, which nothing else resolves."""
    ends = [connection.split()[::2] for connection in connections]
    if not all(len(pair) == 2 for pair in ends):
        return None
    if not _is_loopback(ends[0][1]) or all(_is_loopback(server) for _, server in ends):
        return derived(ends[0][1], "where ssh reached the first host")
    # The first host is this one, reached over loopback. The others saw this host's real address.
    client = next(client for client, server in ends if not _is_loopback(server))
    return derived(client, "this host's address, as the others saw it")


def _is_loopback(address: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(address).is_loopback
    return False
