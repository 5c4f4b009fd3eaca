"""One node's account of a run: what it shows on the terminal, keeps in report.json and gives to `on_finding`."""

import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import msgspec

from rankcall.agent.background_writer import BackgroundWriter
from rankcall.agent.event_log import EventLog
from rankcall.diagnose import agent_faults
from rankcall.model.codes import Code
from rankcall.model.finding import Attempt, Check, Finding, Outcome, Report, Severity
from rankcall.model.secrets import redact, redact_all
from rankcall.record.folder import Presence, RunFolder
from rankcall.report import json, terminal
from rankcall.wire.descriptors import write_all

MAX_NOTICES = 300  # Past this the oldest go, but for the first few: those are the config's and preflight's.
FIRST_KEPT = 50
HOOK_TIMEOUT = 30.0
DISK_TIMEOUT = 5.0
STDERR = 2


class Journal:
    """None of its methods blocks or fails, except that `close` waits for what is still being written."""

    def __init__(self, folder: RunFolder, secrets: Mapping[str, str], on_finding: str | None = None) -> None:
        self.folder, self.secrets, self._on_finding = folder, secrets, on_finding
        self.ignore: frozenset[Code] = frozenset()
        self.cause: Finding | None = None
        self._notices: dict[object, Finding] = {}
        self._early: dict[tuple[Code, str], object] = {}  # The keys of early notices, by their subject.
        self._checks: list[Check] = []
        self._attempts: list[Attempt] = []
        self._outcome: Outcome = "running"
        self._disk_failed = False
        self._screen, self._disk = BackgroundWriter(), BackgroundWriter(self._disk_trouble)
        self.events = EventLog(folder.own, secrets, self._disk_trouble)
        self._hook = BackgroundWriter(self._hook_trouble) if on_finding else None

    @property
    def notices(self) -> list[Finding]:
        return list(self._notices.values())

    @property
    def report(self) -> Report:
        findings = [*filter(None, [self.cause]), *self.notices]
        return Report(outcome=self._outcome, findings=findings, checks=self._checks, attempts=self._attempts)

    @property
    def ignores_cause(self) -> bool:
        return self.cause is not None and self.cause.code in self.ignore

    def open(self, tidy: Callable[[], None] | None = None) -> None:
        self._disk.put(self.folder.create)
        self._disk.put(self.events.open)
        self._save()
        if tidy:
            self._disk.put(tidy)

    def adopt(self, report: Report) -> None:
        """Carries on from the report of another agent, which has shown its notices already."""
        self._notices |= {finding.key: finding for finding in report.findings if not finding.is_error}
        self._checks, self._attempts = report.checks, report.attempts
        self.cause = self.cause or next((finding for finding in report.findings if finding.is_error), None)

    def tell(self, text: str) -> None:
        """A line about the course of things, which is no finding."""
        self._print(f"rankcall: {terminal.harmless(redact(text, self.secrets))}\n")

    def note(self, findings: Iterable[Finding]) -> None:
        """Shows and records warnings and notes."""
        for raw in findings:
            finding = redact_all(raw, self.secrets)
            earlier = self._notices.get(finding.key)
            if finding.code in self.ignore or finding == earlier:
                continue
            shown_early = self._notices.pop(self._early.pop(_subject(finding), None), None)
            self._notices[finding.key] = finding
            if len(self._notices) > MAX_NOTICES:
                del self._notices[list(self._notices)[FIRST_KEPT]]
            if not shown_early:
                self._print(self._render(finding))
            self._save(hook=not (earlier or shown_early) and finding.severity is not Severity.NOTE)

    def note_early(self, findings: Iterable[Finding]) -> None:
        """For what preflight will find again. Its version, which names all hosts, then replaces ours in silence."""
        for raw in findings:
            self.note([raw])
            finding = redact_all(raw, self.secrets)
            self._early[_subject(finding)] = finding.key

    def tabulate(self, checks: Iterable[Check]) -> None:
        self._checks = [*self._checks, *(redact_all(check, self.secrets) for check in checks)]
        self._save()

    def fail(self, cause: Finding) -> None:
        """Records the run's cause at once. `close` shows it, after the ranks' last output."""
        if not self.cause:
            self.cause, self._outcome = redact_all(cause.at(Severity.ERROR), self.secrets), "failed"
            self._notices.pop(self.cause.key, None)
            self._save(hook=True)

    def retry(self, attempt: int, cause: Finding | None = None) -> None:
        """Keeps the cause of an attempt that did not end the run: by default, the one recorded with `fail`."""
        cause, self.cause, self._outcome = cause or self.cause, None, "running"
        if cause:
            self._attempts = [*self._attempts, Attempt(attempt, redact_all(cause, self.secrets))]
            self.note([cause.at(Severity.WARNING).noting(f"This ended attempt {attempt + 1}.")])

    def keep(self, name: str, value: msgspec.Struct) -> None:
        """Stores evidence in the run folder."""
        self._disk.put(lambda: self.folder.write(name, msgspec.json.encode(value)))

    def announce(self, presence: Presence) -> None:
        self._disk.put(partial(self.folder.announce, presence))

    def close(self, show_cause: bool = True) -> None:
        self._outcome = "failed" if self.cause else "ok"
        self._save()
        self._disk.put(partial(self.folder.announce, None))
        self._disk.put(partial(self.events.close, self.cause is not None, DISK_TIMEOUT))
        self._disk.drain(DISK_TIMEOUT)
        if self._hook:
            self._hook.drain(HOOK_TIMEOUT)
        if self.cause and show_cause:
            if not self._disk_failed:
                self._print("\n")
                self.tell(f"the report is in {self.folder.path}")
            self._print(self._render(self.cause))
        self._screen.drain(None)

    def _save(self, hook: bool = False) -> None:
        content = json.encode(self.report)
        self._disk.put(partial(self.folder.write, "report.json", content))
        if hook and self._hook and self._on_finding:
            command = self._on_finding  # The user's own shell command; the report reaches it as data only.
            run = partial(subprocess.run, command, shell=True, check=True, stdout=STDERR, timeout=HOOK_TIMEOUT)
            self._hook.put(partial(run, input=content))

    def _render(self, finding: Finding) -> str:
        return terminal.render(finding, colour=bool(sys.stderr) and terminal.wants_colour(sys.stderr))

    def _print(self, text: str) -> None:
        self._screen.put(partial(write_all, STDERR, text.encode(errors="replace")))

    def _disk_trouble(self, error: Exception) -> None:
        if not self._disk_failed:
            self._disk_failed = True
            summary = f"the run folder {self.folder.path} cannot be written; the job goes on"
            self._warn_on_screen(agent_faults.degraded(summary, str(error), fix="Choose another with --run_dir."))

    def _hook_trouble(self, error: Exception) -> None:
        # The exception's own text quotes the command, which may hold a webhook's secret address.
        how = (
            f"exited with {error.returncode}" if isinstance(error, subprocess.CalledProcessError) else "did not finish"
        )
        self._warn_on_screen(agent_faults.degraded(f"the on_finding command {how}", fix="Try it on a report.json."))

    def _warn_on_screen(self, finding: Finding) -> None:
        if finding.code not in self.ignore:
            self._print(self._render(finding))


def _subject(finding: Finding) -> tuple[Code, str]:
    """What a finding of preflight is about, whichever hosts have it: its summary ends in `on` and their names."""
    return finding.code, finding.summary.rpartition(" on ")[0]
