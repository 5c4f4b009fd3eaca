"""Tells someone who is not watching the terminal: the `on_finding` command, and messages to the `notify` URLs."""

import os
import shlex
import socket
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Literal

from rankcall.agent.background_writer import BackgroundWriter
from rankcall.coordinator import job_stall
from rankcall.diagnose import agent_faults
from rankcall.model import words
from rankcall.model.codes import Code
from rankcall.model.finding import TRAINING_CODES, Finding, Report, Severity
from rankcall.model.plan import Plan
from rankcall.model.request import Options
from rankcall.model.status import JobStatus
from rankcall.record.folder import RunFolder
from rankcall.report import json, terminal

if TYPE_CHECKING:
    from apprise import Apprise

# All in seconds.
HOOK_TIMEOUT = 30.0
SEND_TIMEOUT = 10.0  # For the last message, after the ranks have ended.
STALLED_AFTER = 300.0
STDERR = 2
STALL_CODES = {Code.JOB_STALLED, Code.RANK_STUCK, Code.RANK_FROZEN, Code.GPU_STUCK, Code.NODE_LOST}
# An unproven hang is warned of under these codes, but so are faults that a job goes on with.
MAY_STALL_CODES = {Code.COLLECTIVE_MISMATCH, Code.MODEL_MISMATCH, Code.RANK_LEFT_EARLY, Code.GPU_FAULT, Code.RDMA_FAULT}
NO_MAIN_NODE = {Code.MAIN_UNREACHABLE, Code.NAME_UNRESOLVABLE}

Event = Literal["finding", "restart", "stop"]
Kind = Literal["success", "warning", "failure"]  # As Apprise names them.


class Alerts:
    """One node's. Nothing here blocks or fails, except that `close` waits for what is still being sent."""

    def __init__(
        self, options: Options, folder: RunFolder, report: Callable[[], Report], warn: Callable[[Finding], None]
    ) -> None:
        self.node: int | None = 0  # The node rank, or None while it is unknown. Node 0 speaks for the job.
        self.plan: Plan | None = None
        self.muted = False  # Another rankcall sends this job's messages.
        self._options, self._folder, self._report, self._warn = options, folder, report, warn
        self._hook = BackgroundWriter(self._hook_trouble) if options.on_finding else None
        self._sender = BackgroundWriter(self._sending_trouble) if options.notify else None
        self._services: Apprise | None = None
        self._stall: threading.Timer | None = None
        self._suspect: Finding | None = None  # The latest warning with one of MAY_STALL_CODES.
        self._told: set[Code] = set()
        if self._sender:
            self._sender.put(self._connect)  # Now, so that a wrong URL is noticed while the user is still there.

    def run_hook(self, event: Event) -> None:
        if self._hook and (command := self._options.on_finding):
            report = self._report()
            identity = {
                "RANKCALL_EVENT": event,
                "RANKCALL_RUN_DIR": os.fspath(self._folder.path),
                "RANKCALL_RUN_ID": self.plan.run_id if self.plan else "",
                "RANKCALL_JOB_ID": report.job_id,
                "RANKCALL_NODE_RANK": "" if self.node is None else str(self.node),
            }
            self._hook.put(partial(_run, command, json.encode(report), identity))

    def noticed(self, finding: Finding) -> None:
        is_over = finding.severity is Severity.NOTE and finding.code in STALL_CODES | MAY_STALL_CODES
        if finding.is_warning_among(TRAINING_CODES) and finding.code not in self._told:
            self._told.add(finding.code)
            self._send("is training wrongly", "warning", finding)
        elif finding.code is Code.RANK_BUSY or is_over:
            self._end_stall()
        elif finding.code in STALL_CODES:
            waited = job_stall.NOTICE_AFTER if finding.code is Code.JOB_STALLED else 0
            self._tell_of_stall(finding, max(0, STALLED_AFTER - waited))
        elif finding.code in MAY_STALL_CODES:
            self._suspect = finding

    def measured(self, status: JobStatus) -> None:
        """Takes the ranks' counters, which show whether the job has gone on after a warning."""
        still = min((pace.seconds_since_progress for pace in status.ranks), default=0)
        if self._suspect and still >= STALLED_AFTER and any(pace.waiting_share for pace in status.ranks):
            self._tell_of_stall(self._suspect, 0)

    def restarted(self, cause: Finding) -> None:
        self._end_stall()
        self.run_hook("restart")
        self._send("was restarted", "warning", cause)

    def close(self, cause: Finding | None) -> None:
        self._end_stall()
        self._send("failed" if cause else "finished", "failure" if cause else "success", cause)
        if self._hook:
            self._hook.drain(HOOK_TIMEOUT)
        if self._sender and not self._sender.drain(SEND_TIMEOUT):
            self._sending_trouble(TimeoutError())

    def _tell_of_stall(self, finding: Finding, delay: float) -> None:
        if self._sender and not self._stall:
            news = f"has been stalled for {words.duration(STALLED_AFTER)}"
            self._stall = threading.Timer(delay, self._send, [news, "warning", finding])
            self._stall.daemon = True
            self._stall.start()

    def _end_stall(self) -> None:
        self._suspect = None
        if self._stall:
            self._stall.cancel()
            self._stall = None

    def _speaks_of(self, finding: Finding | None) -> bool:
        """Node 1 stands in for a main node that is gone, or never came."""
        if self.node != 1 or not finding:
            return not self.node
        names_main = self.plan and (0 in finding.ranks if finding.ranks else self.plan.members[0].host in finding.nodes)
        return finding.code in NO_MAIN_NODE or (finding.code is Code.NODE_LOST and bool(names_main))

    def _send(self, news: str, kind: Kind, finding: Finding | None) -> None:
        if not self._sender or self.muted or not self._speaks_of(finding):
            return
        report = self._report()
        name = " ".join(filter(None, [report.program or "the job", report.job_id and f"(job {report.job_id})"]))
        title = f"{name} {news}" + (f": {finding.code}" if finding else "")
        warnings = sorted({each.code.value for each in report.findings if each.severity is Severity.WARNING})
        lines = [
            terminal.render(finding) if finding else f"Warnings: {words.listing(warnings)}\n" if warnings else "",
            f"Command: {shlex.join(report.command)}",
            f"Report: {self._folder.path} on {socket.gethostname()}",
        ]
        self._sender.put(partial(self._deliver, terminal.harmless(title), "\n".join(filter(None, lines)), kind))

    def _connect(self) -> None:
        try:
            import apprise
        except ImportError:
            fix = "pip install 'rankcall[notify]'"
            return self._warn(agent_faults.degraded("--notify needs Apprise; no message will be sent", fix=fix))
        # Its threads for parallel sends would keep this process from exiting.
        self._services = apprise.Apprise(asset=apprise.AppriseAsset(app_id="rankcall", async_mode=False))
        urls: Sequence[str] = self._options.notify
        if wrong := [number for number, url in enumerate(urls, 1) if not self._services.add(url)]:
            summary = f"Apprise cannot use {words.numbered('URL', wrong)} of --notify, so no message will go there"
            self._warn(agent_faults.degraded(summary, fix="`apprise --details` lists the forms of URL."))

    def _deliver(self, title: str, body: str, kind: Kind) -> None:
        from apprise import NotifyFormat, NotifyType

        if self._services and not self._services.notify(body, title, NotifyType(kind), NotifyFormat.TEXT):
            self._sending_trouble(ConnectionError())

    def _sending_trouble(self, error: Exception) -> None:
        # An exception's own text may quote the URL.
        if self._services:
            fix = "Try the URL from this host: apprise -vv -b test URL"
            self._warn(agent_faults.degraded("a message to --notify could not be delivered", fix=fix))

    def _hook_trouble(self, error: Exception) -> None:
        # The exception's own text quotes the command, which may hold a webhook's secret address.
        how = (
            f"exited with {error.returncode}" if isinstance(error, subprocess.CalledProcessError) else "did not finish"
        )
        self._warn(agent_faults.degraded(f"the on_finding command {how}", fix="Try it on a report.json."))


def _run(command: str, report: bytes, variables: Mapping[str, str]) -> None:
    """The command is the user's own. The report reaches it as data only."""
    environ = {**os.environ, **variables}
    subprocess.run(command, shell=True, check=True, input=report, stdout=STDERR, env=environ, timeout=HOOK_TIMEOUT)
