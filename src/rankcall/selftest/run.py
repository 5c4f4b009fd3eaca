"""One start of the test's ranks: tells them the stages, enforces the deadlines, and gathers their logs."""

import asyncio
import contextlib
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

import rankcall
from rankcall.agent.node import Launcher
from rankcall.model import words
from rankcall.model.finding import Finding, Refusal
from rankcall.model.selftest import Event, Run
from rankcall.report.measurements import progress
from rankcall.selftest import bad_links, results
from rankcall.wire.background import first_of
from rankcall.wire.messages import Failing

PROGRAM = Path(rankcall.__file__).parent / "programs" / "selftest"
POLL = 0.1
# Seconds without a sign of life. Importing torch from a cold disk is slow, and DeepSpeed may build its extensions.
LOADING, TRAINING = 180.0, 300.0
STAGE = {"cpu": 30.0, "gpu": 90.0}
PAIR = {"cpu": 15.0, "gpu": 45.0}
GATHERING = 60.0
WATCHDOG_FIRST = 10.0  # After a rank has gone: the watchdog can say more about why, if it can see it.


class _Logs(msgspec.Struct, frozen=True):
    by_rank: Mapping[int, Sequence[Event]]


class Start:
    """After `go`, `run` is what the ranks said and `cause` is the watchdog's verdict, even if it raises."""

    def __init__(self, launcher: Launcher, stages: Sequence[str], on_gpus: bool) -> None:
        self._launcher, self._session, self._stages = launcher, launcher.session, stages
        self._kind = "gpu" if on_gpus else "cpu"
        self._logs: dict[int, list[Event]] = {rank: [] for rank in launcher.session.member.ranks}
        self._late: dict[int, Event] = {}
        self._left_at: dict[int, float] = {}
        self.run = Run(stages=())
        self.cause: Finding | None = None

    @property
    def passed(self) -> bool:
        return not (self.cause or self.run.failure)

    async def go(self, variables: Mapping[str, str] | None = None) -> "Start":
        plan, request = self._session.plan, self._launcher.request
        orders = {"stages": self._stages, "device": request.device, "pair_timeout": PAIR[self._kind]}
        orders["agent_store"] = request.agent_store
        orders["rounds"] = results.rounds(plan, all_rails=self._kind == "gpu")
        with tempfile.TemporaryDirectory(prefix="rankcall-test-") as name:
            folder = Path(name)
            (folder / "orders.json").write_bytes(msgspec.json.encode(orders))
            # Pairs meet in children of the ranks, which the probe would take for ranks that come and go.
            unwatched = ["env", "-u", "RANKCALL_PROBE"] if "pairs" in self._stages else []
            command = [*unwatched, request.python.value, str(PROGRAM), name]
            deadlines = asyncio.ensure_future(self._enforce_deadlines(folder))
            try:
                self.cause = await self._launcher.attempt(lambda seat: command, variables)
            except Refusal as refusal:
                self.cause = refusal.finding
                raise
            finally:
                deadlines.cancel()
                self._show("\x1b[K")
                self._read(folder)
                own = {rank: [*log, *filter(None, [self._late.get(rank)])] for rank, log in self._logs.items()}
                self.run = results.merge(own, self._stages, plan)
        gathering = self._session.round(_Logs(own), self._settle, Run, GATHERING)
        merged = await self._launcher.unless_ended(gathering)
        self.run = merged or self.run
        return self

    def _settle(self, entries: Mapping[int, _Logs]) -> dict[int, Run]:
        logs = {rank: log for entry in entries.values() for rank, log in entry.by_rank.items()}
        return dict.fromkeys(entries, results.merge(logs, self._stages, self._session.plan))

    def _read(self, folder: Path) -> None:
        for rank, log in self._logs.items():
            with contextlib.suppress(FileNotFoundError):
                lines = (folder / f"{rank}.jsonl").read_bytes().split(b"\n")[len(log) : -1]
                log += [msgspec.json.decode(line, type=Event) for line in lines]

    async def _enforce_deadlines(self, folder: Path) -> None:
        began = time.monotonic()
        while not self._late:
            await asyncio.sleep(POLL)
            self._read(folder)
            current = {rank: self._stage(log) for rank, log in self._logs.items()}
            earliest = min(map(self._stages.index, current.values()))
            self._show(progress(self._stages[earliest], earliest, len(self._stages)))
            if not self._session.watched or self._session.stopped.done():
                continue
            gone = {report.rank for report in self._session.watched.progress() if report.gone}
            for rank, stage in current.items():
                if reason := self._overdue(rank, stage, rank in gone, began):
                    self._late[rank] = Event(time.monotonic(), stage, reason=reason, late=True)
        # The coordinator now looks at all ranks, finds the cause, and stops them.
        self._session.send(Failing(self._session.attempt, min(self._late)))
        await first_of(self._session.over, timeout=self._launcher.request.shutdown_timeout + GATHERING)
        if not self._session.over.done():
            run = results.merge({rank: [event] for rank, event in self._late.items()}, self._stages, self._session.plan)
            self._session.leave(bad_links.unexplained(run, None, ()), "SIGKILL")

    def _overdue(self, rank: int, stage: str, is_gone: bool, began: float) -> str:
        # The ranks' clock is ours: CLOCK_MONOTONIC is one for all processes of a host.
        log, now = self._logs[rank], time.monotonic()
        has_finished = bool(log and log[-1].result and stage == self._stages[-1])
        if is_gone and not has_finished and now - self._left_at.setdefault(rank, now) > WATCHDOG_FIRST:
            return f"rank {rank} left in the middle of it"
        timeout = self._timeout(stage, log)
        is_late = now - (log[-1].at if log else began) > timeout
        return f"it did not end within {words.duration(timeout)}" if is_late else ""

    def _stage(self, log: Sequence[Event]) -> str:
        return next((event.stage for event in reversed(log) if event.stage), self._stages[0])

    def _timeout(self, stage: str, log: Sequence[Event]) -> float:
        if stage in ("start", "pairs"):  # Until all ranks have met, another node may still be importing torch.
            have_met = stage == "start" and self._launcher.request.agent_store and any(event.device for event in log)
            return STAGE[self._kind] if have_met else LOADING
        if stage in ("training", "finish"):
            return max(TRAINING, self._session.plan.policy.hang_timeout or 0)
        return self._session.plan.policy.hang_timeout or STAGE[self._kind]

    def _show(self, text: str) -> None:
        if sys.stderr and sys.stderr.isatty():
            print(text, end="", file=sys.stderr, flush=True)
