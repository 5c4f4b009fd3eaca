"""Runs a script on real Gloo ranks under the real probe, hub and watchdog, without the rest of the launcher."""

import asyncio
import atexit
import contextlib
import functools
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

from rankcall.agent.monitor.hub import BOOT, ProbeHub
from rankcall.coordinator.watchdog import Watchdog
from rankcall.diagnose.crash.root_cause import root_cause
from rankcall.model.failures import Ending
from rankcall.model.ranks import JobSnapshot
from rankcall.model.request import Options, Policy

from support.hangs import playback

PYTHON = os.environ.get("RANKCALL_TEST_PYTHON", sys.executable)  # Of the ranks.
TRANSFORMERS = ("transformers.trainer", "transformers.models.gpt2.modeling_gpt2")  # For `imports`.
PRELUDE = """\
import os, sys, time, threading, queue, torch, torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
def join(store="store"):
    dist.init_process_group("gloo", init_method="file://" + os.path.abspath(store), rank=RANK, world_size=WORLD)
"""


class Listener:
    """Writes down what a hub tells."""

    def __init__(self):
        self.events = []
        self.notices = []

    def torch_imported(self):
        self.events.append(("torch",))

    def rank_raised(self, rank):
        self.events.append(("raised", rank))

    def notice(self, finding):
        self.notices.append(finding)

    def rank_appeared(self, rank, world, attempt):
        self.events.append(("appeared", rank, world, attempt))

    def rank_vanished(self, rank):
        self.events.append(("vanished", rank))


def ending_of(status):
    return Ending(signal=signal.Signals(-status).name) if status < 0 else Ending(status)


@functools.cache
def zygote(recorded=False, python=sys.executable, imports=()):
    path = os.pathsep.join([BOOT, *[str(playback.FAKE_TORCH)] * recorded])
    env = {**os.environ, "PYTHONPATH": path, "RANKCALL_PROBE": tempfile.gettempdir(), "OMP_NUM_THREADS": "1"}
    env |= {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    command = [python, str(Path(__file__).with_name("zygote.py")), *imports]
    process = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(process.stdin.close)
    assert process.stdout.readline() == "ready\n"
    news = queue.Queue()
    threading.Thread(target=lambda: [news.put(json.loads(line)) for line in process.stdout], daemon=True).start()
    return process, news


@dataclass
class Outcome:
    script: Path
    findings: list = field(default_factory=list)
    snapshot: JobSnapshot | None = None
    snapshots: int = 0
    endings: dict = field(default_factory=dict)
    pids: dict = field(default_factory=dict)
    samples: list = field(default_factory=list)  # Of the training checks.

    @property
    def cause(self):
        return next((finding for finding in self.findings if finding.is_error), None)

    @property
    def codes(self):
        return [str(finding.code) for finding in self.findings]

    @property
    def succeeded(self):
        return self.cause is None and set(self.endings.values()) == {Ending(0)}

    @property
    def log(self):
        return self.script.with_name("log").read_text()

    def marked(self, mark="# blame"):
        """The numbers of the script's lines that end in this mark."""
        lines = self.script.read_text().splitlines()
        return {number for number, line in enumerate(lines, 1) if line.endswith(mark)}

    def lines(self, finding):
        return {place.line for place in finding.locations if place.file == str(self.script)}


def run(
    folder,
    source,
    world=3,
    until=None,
    env=None,
    collective_timeout=None,
    joined=True,
    recorded=False,
    python=PYTHON,
    imports=(),
    **policy,
):
    """Runs until the ranks have ended, an error is found, or `until(outcome)` holds.

    With `recorded`, the ranks have the torch of `playback`. `imports` are loaded once for all jobs that name them.
    """
    script = folder / "job.py"
    script.with_name("log").write_text("")
    script.write_text((playback.PRELUDE if recorded else PRELUDE + "join()\n" * joined) + textwrap.dedent(source))
    options = Options(policy=Policy(**policy), collective_timeout=collective_timeout)
    return asyncio.run(
        _run(Outcome(script), world, options, until or (lambda _: False), env or {}, zygote(recorded, python, imports))
    )


async def _run(outcome, world, options, until, variables, forker):
    process, news = forker
    listener = Listener()
    hub = ProbeHub("here", options, listener)
    await hub.open()
    for rank in range(world):
        env = hub.environment({"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(world), **variables})
        env.pop("PYTHONPATH")  # The zygote has loaded the probe.
        order = {"env": env, "script": str(outcome.script), "log": str(outcome.script.with_name("log"))}
        print(json.dumps(order), file=process.stdin, flush=True)
    ranks = {}

    def hear(item):
        if "rank" in item:
            ranks[item["pid"]], outcome.pids[item["rank"]] = item["rank"], item["pid"]
            hub.adopt(item["rank"], item["pid"])
        else:
            outcome.endings[ranks[item["pid"]]] = ending_of(item["status"])
            hub.ended(ranks[item["pid"]], ending_of(item["status"]))

    async def keep_hearing():
        while True:
            while not news.empty():
                hear(news.get())
            await asyncio.sleep(0.02)

    while len(ranks) < world:
        hear(news.get(timeout=60))
    hearing = asyncio.create_task(keep_hearing())
    try:
        await asyncio.wait_for(_watch(outcome, hub, listener, world, Watchdog(options.policy), until), 90)
    finally:
        hearing.cancel()
        known = dict(outcome.endings)
        for rank, pid in outcome.pids.items():
            if rank not in known:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
                    os.killpg(pid, signal.SIGKILL)
        while len(outcome.endings) < world:
            hear(news.get(timeout=60))
        outcome.endings = known or {None: None}
        await hub.close()
    outcome.findings += listener.notices
    outcome.samples += hub.samples()
    return outcome


async def _watch(outcome, hub, listener, world, watchdog, until):
    async def snapshot():
        outcome.snapshot = JobSnapshot(world=world, ranks=await hub.snapshot())
        outcome.snapshots += 1
        return outcome.snapshot

    while not outcome.cause and not until(outcome):
        await asyncio.sleep(0.1)
        if any(event[0] == "raised" for event in listener.events) or any(e.failed for e in outcome.endings.values()):
            for _ in range(20):  # As the coordinator does, while only bystanders have failed.
                if (cause := root_cause(await snapshot())).code != "cause-unknown":
                    break
                await asyncio.sleep(0.25)
            outcome.findings.append(cause)
        elif len(outcome.endings) == world:
            outcome.findings += watchdog.finish(await snapshot())
            return
        else:
            watchdog.heard(hub.progress(), time.monotonic())
            outcome.findings += watchdog.remarks(time.monotonic())
            if watchdog.wants_snapshot(time.monotonic()):
                outcome.findings += watchdog.judge(await snapshot(), time.monotonic())
