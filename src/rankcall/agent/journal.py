"""One node's account of a run: what it shows on the terminal, keeps in the run folder and sends as alerts."""

import contextlib
import os
import socket
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timezone
from functools import partial

import msgspec
from msgspec import structs

from rankcall.agent.alerts import Alerts
from rankcall.agent.background_writer import BackgroundWriter
from rankcall.agent.event_log import EventLog
from rankcall.diagnose import agent_faults
from rankcall.model.codes import Code
from rankcall.model.finding import TRAINING_CODES, Attempt, Check, Finding, Outcome, Report, Severity
from rankcall.model.request import Options
from rankcall.model.secrets import HIDDEN, redact, redact_all, redact_arguments
from rankcall.model.status import STEP_TIMES_FILE, JobStatus, StepTimes
from rankcall.record.folder import Presence, RunFolder
from rankcall.report import json, terminal
from rankcall.wire.descriptors import write_all

MAX_NOTICES = 300  # Past this the oldest go, but for the first few: those are the config's and preflight's.
FIRST_KEPT = 50
DISK_TIMEOUT = 5.0
STEP_TIMES_EVERY = 60.0
STDERR = 2
NO_OPTIONS = Options()


class Journal:
    """None of its methods blocks or fails, except that `close` waits for what is still being written."""

    def __init__(self, folder: RunFolder, secrets: Mapping[str, str], options: Options = NO_OPTIONS) -> None:
        self.folder, self.secrets, self._options = folder, secrets, options
        self.ignore: frozenset[Code] = options.policy.ignore
        self.cause: Finding | None = None
        self._head = Report()  # What the report says of the command. `open` fills it in.
        self._notices: dict[object, Finding] = {}
        self._checks: list[Check] = []
        self._attempts: list[Attempt] = []
        self._outcome: Outcome = "running"
        self._began = self._steps_saved = time.monotonic()
        self._step_times = StepTimes()
        self._status: JobStatus | None = None
        self._shown: Finding | None = None  # The cause, once it has been printed.
        self._last_printed = ""
        self._troubles: set[object] = set()
        self._disk_failed = False
        self._screen, self._disk = BackgroundWriter(), BackgroundWriter(self._disk_trouble)
        self._metrics = BackgroundWriter(self._metrics_trouble) if options.metrics_file else None
        self.events = EventLog(folder.own, secrets, self._disk_trouble)
        self.alerts = Alerts(options, folder, lambda: self.report, self._warn_on_screen)

    @property
    def notices(self) -> list[Finding]:
        return list(self._notices.values())

    @property
    def report(self) -> Report:
        findings = [*filter(None, [self.cause]), *self.notices]
        changing = {"findings": findings, "checks": self._checks, "attempts": self._attempts}
        return structs.replace(self._head, outcome=self._outcome, **changing)

    @property
    def ignores_cause(self) -> bool:
        return self.cause is not None and self.cause.code in self.ignore

    def open(self, tidy: Callable[[], None] | None = None, program: str = "") -> None:
        """Begins a new run in the folder. `program` is the script or tool that the job runs."""
        folder = ""
        with contextlib.suppress(OSError):  # It may have been deleted.
            folder = os.getcwd()
        command = ["rankcall", *redact_arguments(_without_alerts(sys.argv[1:]), self.secrets)]
        head = Report(command=command, program=program, folder=folder, job_id=self._options.job_id, started=_now())
        self._head = redact_all(head, self.secrets)
        self._disk.put(self.folder.create)
        self._disk.put(self.events.open)
        self.announce(Presence(socket.gethostname(), os.getpid(), ""))
        self._save()
        if tidy:
            self._disk.put(tidy)

    def adopt(self, report: Report) -> None:
        """Carries on from the report of another agent, which has shown its notices already."""
        self._head = self._head if self._head.started else report
        self._notices |= {finding.key: finding for finding in report.findings if not finding.is_error}
        self._checks, self._attempts = report.checks, report.attempts
        self.cause = self.cause or next((finding for finding in report.findings if finding.is_error), None)

    def tell(self, text: str) -> None:
        """A line about the course of things, which is no finding."""
        self._print(f"rankcall: {terminal.harmless(redact(text, self.secrets))}\n")

    def note(self, findings: Iterable[Finding]) -> None:
        """Shows and records warnings and notes. One with the subject of an earlier one replaces that in silence."""
        for raw in findings:
            if raw.code in self.ignore:
                continue
            finding = redact_all(raw, self.secrets)
            self.alerts.noticed(finding)
            earlier = self._notices.get(finding.key)
            if finding == earlier:
                continue
            subject = finding.subject and (finding.code, finding.subject)
            replaced = [key for key, other in self._notices.items() if (other.code, other.subject) == subject]
            for key in replaced:
                del self._notices[key]
            self._add(finding)
            if not replaced:
                self._print(self._render(finding))
                self._mark(finding)
            if not (earlier or replaced) and finding.severity is not Severity.NOTE:
                self.alerts.run_hook("finding")

    def tabulate(self, checks: Iterable[Check]) -> None:
        self._checks = [*self._checks, *(redact_all(check, self.secrets) for check in checks)]
        self._save()

    def fail(self, cause: Finding) -> None:
        """Records the run's cause at once. `close` shows it, after the ranks' last output."""
        if not self.cause:
            self.cause, self._outcome = redact_all(cause.at(Severity.ERROR), self.secrets), "failed"
            self._notices.pop(self.cause.key, None)
            self._mark(self.cause)
            self._save()
            self.alerts.run_hook("stop")

    def amend(self, cause: Finding) -> None:
        """Takes a later version of the run's cause, if that shows more lines."""
        fuller = redact_all(cause, self.secrets)
        if self.cause and self.cause.key == fuller.key and len(fuller.locations) > len(self.cause.locations):
            self.cause = fuller
            self._save()

    def show_cause(self) -> None:
        """Shows the cause now, under a command that may take long to end. It has been printed when this returns."""
        if self.cause and not self.ignores_cause:
            self._print_ending(self._render(self.cause))
            self._screen.drain(DISK_TIMEOUT)

    def retry(self, attempt: int, cause: Finding | None = None, restarts: bool = True) -> None:
        """Keeps the cause of an attempt that did not end the run: by default, the one recorded with `fail`."""
        cause, self.cause, self._outcome = redact_all(cause, self.secrets) if cause else self.cause, None, "running"
        if not cause:
            return
        self._attempts = [*self._attempts, Attempt(attempt, cause)]
        if cause.code not in self.ignore:
            warning = cause.at(Severity.WARNING).noting(f"This ended attempt {attempt + 1}.")
            self._add(warning)
            if cause is not self._shown:
                self._print(self._render(warning))
                self._mark(warning)
        if restarts:
            self.alerts.restarted(cause)

    def measure(self, status: JobStatus) -> None:
        """Takes the job's counters, which the main node reads every few seconds."""
        now, self._status = time.monotonic(), status
        self.alerts.measured(status)
        if rate := status.steps_per_second:
            self._step_times.add(now - self._began, 1 / rate)
        if now - self._steps_saved >= STEP_TIMES_EVERY:
            self._save_step_times()
        self._write_metrics()

    def keep(self, name: str, value: msgspec.Struct) -> None:
        """Stores evidence in the run folder."""
        self._disk.put(lambda: self.folder.write(name, msgspec.json.encode(value)))

    def announce(self, presence: Presence) -> None:
        self._disk.put(partial(self.folder.announce, presence))

    def close(self, status: int | None = None, show_cause: bool = True, quiet_since_shown: bool = False) -> None:
        """Leaves the training warnings and the cause as the last thing on the screen.

        `status` is the launcher's exit status. `quiet_since_shown` says that no process has printed since `show_cause`.
        """
        self._outcome = "failed" if self.cause else "ok"
        self._head = structs.replace(self._head, ended=_now(), exit_status=status)
        self._save()
        self._save_step_times()
        self._write_metrics()
        self._disk.put(partial(self.folder.announce, None))
        self._disk.put(partial(self.events.close, self.cause is not None, DISK_TIMEOUT))
        for writer in filter(None, [self._disk, self._metrics]):
            writer.drain(DISK_TIMEOUT)
        self.alerts.close(self.cause)
        last = [each for each in self.notices if each.is_warning_among(TRAINING_CODES)]
        ending = "".join(map(self._render, [*last, *([self.cause] if self.cause and show_cause else [])]))
        self._screen.drain(None)
        if ending and not (quiet_since_shown and ending == self._last_printed) and not _stderr_ends_with(ending):
            self._print_ending(ending)
        self._screen.drain(None)

    def _add(self, notice: Finding) -> None:
        self._notices[notice.key] = notice
        if len(self._notices) > MAX_NOTICES:
            del self._notices[list(self._notices)[FIRST_KEPT]]
        self._save()

    def _mark(self, finding: Finding) -> None:
        self._step_times.mark(time.monotonic() - self._began, finding.code, finding.severity)

    def _save(self) -> None:
        self._disk.put(partial(self.folder.write, "report.json", json.encode(self.report)))

    def _save_step_times(self) -> None:
        self._steps_saved = time.monotonic()
        if self._step_times.points:
            self._disk.put(partial(self.folder.write, STEP_TIMES_FILE, msgspec.json.encode(self._step_times)))

    def _write_metrics(self) -> None:
        if self._metrics and (path := self._options.metrics_file) and self.alerts.node == 0 and not self.alerts.muted:
            from rankcall.report import metrics

            if self._metrics.is_idle or self._head.ended:  # Writes to a dead mount must not pile up.
                self._metrics.put(partial(metrics.write, path, self.folder.path.name, self.report, self._status))

    def _print_ending(self, text: str) -> None:
        if not self._disk_failed:
            self._print("\n")
            self.tell(f"the report is in {self.folder.path}")
        self._print(text)
        self._shown = self.cause

    def _render(self, finding: Finding) -> str:
        return terminal.render(finding, colour=bool(sys.stderr) and terminal.wants_colour(sys.stderr))

    def _print(self, text: str) -> None:
        self._last_printed = text
        self._screen.put(partial(write_all, STDERR, text.encode(errors="replace")))

    def _disk_trouble(self, error: Exception) -> None:
        self._disk_failed = True
        summary = f"the run folder {self.folder.path} cannot be written; the job goes on"
        self._warn_once(agent_faults.degraded(summary, str(error), fix="Choose another with --run_dir."))

    def _metrics_trouble(self, error: Exception) -> None:
        summary = f"{self._options.metrics_file} cannot be written; the job goes on"
        fix = "Give --metrics_file a file in a folder that exists and that you may write."
        self._warn_once(agent_faults.degraded(summary, str(error), fix=fix))

    def _warn_once(self, finding: Finding) -> None:
        if finding.key not in self._troubles:
            self._troubles.add(finding.key)
            self._warn_on_screen(finding)

    def _warn_on_screen(self, finding: Finding) -> None:
        """It is called from the background threads, and so leaves the report alone."""
        if finding.code not in self.ignore:
            self._print(self._render(finding))


def _now() -> datetime:
    return datetime.fromtimestamp(round(time.time(), 1), timezone.utc)


def _without_alerts(arguments: Sequence[str]) -> list[str]:
    """Hides the value of `--on_finding`, a shell command that may hold a secret address of any form."""
    kept: list[str] = []
    for word, before in zip(arguments, ["", *arguments], strict=False):
        flag, equals, _ = word.partition("=")
        kept.append(
            HIDDEN if _is_on_finding(before) else f"{flag}={HIDDEN}" if equals and _is_on_finding(flag) else word
        )
    return kept


def _is_on_finding(flag: str) -> bool:
    return len(flag) >= len("--on") and "--on-finding".startswith(flag.replace("_", "-"))  # Flags may be abbreviated.


def _stderr_ends_with(text: str) -> bool:
    """It can be known only where standard error is a file, as under a scheduler."""
    wanted, path = text.encode(errors="replace"), f"/proc/self/fd/{STDERR}"
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                file.seek(-len(wanted), os.SEEK_END)
                return file.read() == wanted
    return False
