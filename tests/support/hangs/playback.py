"""Plays recordings of real NCCL ranks through the real probe, agent and rules, on CPUs.

Each rank is a process under the probe. Only torch is faked: its recorder gives back the recorded dump, and the main
thread stands in frames with the recorded files and lines. The recordings lack the groups' own call counts and the
`group` argument of a call, so those are worked out from the entries.
"""

import datetime
import json
import lzma
import sys
import time
import timeit
from pathlib import Path
from types import SimpleNamespace

HERE = Path(__file__).resolve().parent
TESTS = HERE.parents[1]
FAKE_TORCH = HERE / "recorded_torch"
RECORDINGS = TESTS / "data" / "nccl"
PRELUDE = f"""\
import os, sys, time, torch
sys.path.insert(0, {str(HERE)!r})
from playback import Player
RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
"""


def load(scenario):
    text = lzma.decompress((RECORDINGS / f"{scenario}.json.xz").read_bytes()).decode()
    return json.loads(text.replace('"/job/', f'"{TESTS}/gpu/jobs/'))


def additions_in(seconds):
    """How long a range this CPU sums in so much time. With a fixed length, a fast CPU would count as idle."""
    length = 200_000
    return round(length * seconds / min(timeit.repeat(lambda: sum(range(length)), repeat=3, number=1)))


class Player:
    """One rank at one moment of a scenario. A rank that had left by then is played as it exited."""

    def __init__(self, scenario, moment, rank, world):
        self.rank, self.world, recorded = rank, world, load(scenario)
        self.stalled = moment == "stalled" and f"stalled-rank{rank}" in recorded
        now = recorded[f"{'stalled' if self.stalled else 'exit'}-rank{rank}"]
        self.recorder, self.stack = {"entries": [], "pg_status": {}, **now["recorder"]}, now["main_thread"]
        self.entries = self.recorder["entries"]
        self.whole_run = recorded.get(f"exit-rank{rank}", now)["recorder"]
        self.groups = {}

    def join(self):
        import torch

        helper = torch.distributed.distributed_c10d._new_process_group_helper
        for name, config in {"0": {"desc": "default_pg"}, **self.whole_run.get("pg_config", {})}.items():
            members = [] if name == "0" else json.loads(config["ranks"])
            timeout = datetime.timedelta(minutes=10)
            self.groups[name] = helper(self.world, self.rank, members, "nccl", name, config["desc"], timeout)
        return self

    def capture(self, collectives):
        import torch

        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        self.groups["0"].count += collectives
        graph.capture_end()
        return self

    def issue(self):
        import torch

        shift = time.time_ns() - max((entry["time_created_ns"] for entry in self.entries), default=0)
        for entry in self.entries:
            group = self.groups[entry["process_group"][0]]
            group.count = max(group.count, entry["collective_seq_id"])
            entry["thread_id"] = "0"
            for field in ("time_created_ns", "time_discovered_completed_ns"):
                entry[field] = entry[field] and entry[field] + shift
            if entry["is_p2p"]:
                group.send([SimpleNamespace(is_cuda=True)], 0, 0)
        torch.recording = self.recorder
        return self

    def raise_at(self, stack, error):
        """For a rank whose log has a traceback. `stack` has files, lines and names, the outermost first."""
        self.stalled, self.stack = True, stack
        self.stand(error)

    def stand(self, error=None):
        """Stays at the recorded line for good: asleep where the job sleeps, and else spinning, as CUDA does."""
        if not self.stalled:
            sys.exit(0)
        upcoming = self.whole_run.get("entries", [])[len(self.entries) :]
        group = self.groups[upcoming[0]["process_group"][0]] if upcoming else None
        body = "raise error" if error else "while 1: sleep(0.02); sum(range(spin))"
        scope = {"error": error, "sleep": time.sleep, "spin": 0 if self.stack[-1][2] == "late" else additions_in(0.01)}
        for file, line, name in reversed(self.stack):
            exec(compile("\n" * (line - 2) + f"def function(group):\n {body}", file, "exec"), scope)
            function = scope["function"]
            function.__code__ = function.__code__.replace(co_name=name)
            body, scope = "inner(group)", {"inner": function}
        function(group)
