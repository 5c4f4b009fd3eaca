"""The NCCL path from the recorder's entries to the verdict, on dumps in the format of torch's FlightRecorder.

Only the C++ side is faked: the two functions that need a CUDA build.
"""

import os
import pickle
import time
from types import SimpleNamespace

import msgspec
import pytest

from rankcall.coordinator.watchdog import Watchdog
from rankcall.diagnose.hang.rules import explain_failure
from rankcall.model.calls import GroupView, ThreadView
from rankcall.model.failures import Ending
from rankcall.model.ranks import RankView
from rankcall.model.request import Policy
from rankcall.probe import hooks
from rankcall.probe.groups import GroupRegistry
from rankcall.probe.recorder import Recorder

from support.hangs.simulator import watch
from support.hangs.snapshots import job, line


class Gpu:
    """One rank's ProcessGroupNCCL objects and their recorder."""

    def __init__(self, rank, members=range(3), groups=("0",), version="2.13.0"):
        self.rank, self.entries, self.entry_dumps = rank, [], 0
        self.counters = {name: {"collective": 0, "p2p": 0} for name in groups}
        self.registry = GroupRegistry()
        names = {}
        for name in groups:
            self.registry.begin(name, members, ["nccl"], "").forming = False
            counter = self.counters[name]
            names[type("Group", (), {"_get_sequence_number_for_group": lambda _, c=counter: c["collective"]})()] = name
        c10d = SimpleNamespace(_world=SimpleNamespace(pg_names=names, pg_group_ranks={}))
        torch = SimpleNamespace(
            __version__=version,
            distributed=SimpleNamespace(distributed_c10d=c10d),
            _C=SimpleNamespace(_distributed_c10d=SimpleNamespace(_dump_nccl_trace=self._dump)),
        )
        self.recorder = Recorder(torch, self.registry)

    def issue(self, name, size=4, done=False, at=10, group="0", dtype="Float", step=1):
        """`step` is 0 for a batch's later parts and its closing entry, which share a number."""
        p2p = name.startswith(("send", "recv"))
        counter = self.counters[group]
        counter["p2p" if p2p else "collective"] += step
        sizes = [] if name in ("coalesced", "ALLGATHER_coalesced", "REDUCE_SCATTER_coalesced") else [[size]]
        self.entries.append(
            {
                "record_id": len(self.entries),
                "pg_id": list(self.counters).index(group),
                "process_group": (group, "default_pg" if group == "0" else "undefined"),
                "collective_seq_id": counter["collective"],
                "p2p_seq_id": counter["p2p"],
                "is_p2p": p2p,
                "profiling_name": f"nccl:{name}",
                "input_sizes": sizes,
                "output_sizes": sizes,
                "input_dtypes": [dtype] * len(sizes),
                "output_dtypes": [dtype] * len(sizes),
                "state": "completed" if done else "scheduled",
                "retired": done,
                "time_created_ns": time.time_ns(),
                "timeout_ms": 600_000,
                "thread_id": "1",
                "frames": [{"name": "main", "filename": "/home/me/train.py", "line": at}] if at else [],
            }
        )
        return self

    def _dump(self, collectives, frames, only_active):
        self.entry_dumps += collectives
        status = {}
        for entry in self.entries:
            of = status.setdefault(str(entry["pg_id"]), {"last_completed_collective": -1})
            of["last_enqueued_collective"] = number = entry["record_id"]
            of.update({"last_completed_collective": number} if entry["retired"] else {})
        return pickle.dumps({"pg_status": status, **({"entries": self.entries} if collectives else {})})

    def view(self, inside="", **facts):
        """Its CPU has run ahead, and spins in `.item()` at line 99."""
        self.recorder.discover()
        self.recorder.progress()
        groups, _ = self.recorder.groups(self.recorder.read(last="ending" in facts))
        threads = [] if "ending" in facts else [ThreadView(name="main", stack=[line(99)], inside=inside)]
        facts = {"activity": "working", "still": 1e6, "stack": [line(99)], "graphs": self.registry.graphs, **facts}
        groups = msgspec.convert(groups, list[GroupView])
        return RankView(rank=self.rank, host="gpu", backends=["nccl"], groups=groups, threads=threads, **facts)


def gpus(**settings):
    return [Gpu(rank, **settings).issue("all_reduce", done=True) for rank in range(3)]


def verdict(*ranks):
    """The first thing said in 40 s."""
    views = [rank if isinstance(rank, RankView) else rank.view() for rank in ranks]
    said = watch(Watchdog(Policy()), *job(*views), 0, 40)
    return said[0][1] if said else None


def lines(finding):
    return {place.line for place in finding.locations}


@pytest.mark.fires("collective-mismatch")
def test_the_oldest_unfinished_collective_is_compared_and_gives_the_line():
    first, *rest = gpus()
    first.issue("_all_gather_base", at=20)
    for gpu in (first, *rest):
        for _ in range(300):
            gpu.issue("all_reduce", at=30)
    cause = verdict(first, *rest)
    assert (cause.is_error, list(cause.ranks), lines(cause)) == (True, [0], {20, 30})


def test_ddps_all_reduce_has_no_line_of_its_own_so_the_main_threads_is_shown():
    first, *rest = gpus()
    cause = verdict(first.issue("all_reduce_barrier", 1, at=20), *(gpu.issue("all_reduce", at=0) for gpu in rest))
    assert (cause.is_error, lines(cause)) == (True, {20, 99})


@pytest.mark.spares("collective-mismatch")
@pytest.mark.parametrize(
    ("one", "others"),
    [
        (("all_reduce_barrier", 1), ("all_reduce", 1)),
        (("all_gather", 4), ("_all_gather_base", 4)),
        (("all_to_all", 3), ("all_to_all", 9)),
    ],
)
def test_calls_that_pair_are_no_mismatch(one, others):
    first, *rest = gpus()
    assert verdict(first.issue(*one), *(gpu.issue(*others) for gpu in rest)).code == "rank-busy"


@pytest.mark.spares("collective-mismatch")
@pytest.mark.parametrize("done", [False, True])
@pytest.mark.parametrize(
    ("part", "closing"),
    [
        ("_broadcast_oop", "ALLGATHER_coalesced"),
        ("_reduce_oop", "REDUCE_SCATTER_coalesced"),
        ("broadcast", "coalesced"),
    ],
)
def test_an_uneven_all_gather_and_other_batches_are_no_mismatch(part, closing, done):
    ranks = gpus()
    for gpu in ranks:
        gpu.issue(part, 1).issue(part, 2, step=0).issue(part, 3, step=0).issue(closing, done=done, step=0)
        gpu.issue("all_reduce")
    notice = verdict(*ranks)
    assert notice.code == "rank-busy"
    assert notice.evidence[0] == f"Rank 0 is in collective #{3 if done else 2} of the default group."


def test_a_batch_that_is_still_being_issued_is_no_mismatch():
    ranks = [gpu.issue("broadcast", 1).issue("broadcast", 2, step=0) for gpu in gpus()]
    assert verdict(*ranks).code == "rank-busy"


def test_split_groups_that_share_a_name_are_not_compared():
    """Older torch gives all the parts of one `split_group` the same name."""
    ranks = [Gpu(rank, members=(0, 1) if rank < 2 else (2, 3), groups=("1",)) for rank in range(4)]
    ranks = [gpu.issue("all_reduce", 4 if gpu.rank < 2 else 8, group="1") for gpu in ranks]
    assert verdict(*ranks).code == "rank-busy"


def test_a_torch_that_counts_batches_of_sends_as_collectives_proves_nothing():
    first, *rest = gpus(version="2.5.1+cu124")
    notice = verdict(first.issue("broadcast").view("wait"), *(gpu.issue("all_reduce").view("wait") for gpu in rest))
    assert (notice.code, notice.is_error, first.entry_dumps) == ("rank-busy", False, 0)
    assert "2.5.1" in first.recorder.unrecorded["nccl"]


def test_a_finished_batch_of_sends_is_over_although_its_parts_never_complete():
    first, *rest = gpus()
    first.issue("send 0->1").issue("recv 0<-1", step=0).issue("coalesced", done=True, step=0).issue("broadcast", at=20)
    cause = verdict(first, *(gpu.issue("all_reduce") for gpu in rest))
    assert cause.is_error and "rank 0 called broadcast" in cause.summary


@pytest.mark.parametrize("doubt", ["a member has not come", "a graph was captured", "only the types differ"])
def test_a_mismatch_that_is_not_certain_is_a_notice(doubt):
    first, second, third = gpus()
    first.issue("all_reduce", dtype="Int") if doubt == "only the types differ" else first.issue("broadcast")
    second.issue("all_reduce")
    third if doubt == "a member has not come" else third.issue("all_reduce")
    third.registry.graphs = doubt == "a graph was captured"
    notice = verdict(first, second, third)
    assert (notice.code, notice.severity, notice.certainty) == ("collective-mismatch", "warning", "likely")


def test_cycles_are_notices():
    first, *rest = gpus(groups=("0", "1"))
    across_groups = verdict(first.issue("all_reduce", group="1"), *(gpu.issue("all_reduce") for gpu in rest))
    first, second, third = gpus()
    across_recvs = verdict(first.issue("recv 0<-1"), second.issue("recv 1<-0"), third)
    for notice in (across_groups, across_recvs):
        assert "cycle" in notice.summary and not notice.is_error


@pytest.mark.fires("rank-left-early")
def test_a_rank_that_exited_without_the_awaited_call_stops_the_job():
    first, second, third = gpus()
    cause = verdict(first.issue("all_reduce"), second.issue("all_reduce"), third.view(ending=Ending(0)))
    assert (cause.code, cause.is_error, list(cause.ranks)) == ("rank-left-early", True, [2])


@pytest.mark.spares("rank-left-early")
def test_a_rank_that_exited_after_issuing_it_is_not_needed():
    first, second, third = (gpu.issue("all_reduce") for gpu in gpus())
    assert verdict(first, second, third.view(ending=Ending(0))).code == "rank-busy"


@pytest.mark.spares("rank-left-early")
def test_a_stage_that_sent_its_last_data_and_exited_does_not_stop_the_next_whose_gpu_is_still_busy():
    first, second, third = gpus()
    left = first.issue("send 0->1", done=True).view(ending=Ending(0))
    said = watch(Watchdog(Policy()), *job(left, second.issue("recv 1<-0").view(), third.view()), 0, 40)
    assert all(after >= 5 and (found.severity, found.certainty) == ("warning", "likely") for after, found in said)


def test_a_rank_that_exited_without_a_last_dump_is_only_suspected():
    first, second, _ = (gpu.issue("all_reduce") for gpu in gpus())
    notice = verdict(first, second, RankView(rank=2, host="gpu", ending=Ending(0), stale=True))
    assert (notice.code, notice.is_error, list(notice.ranks)) == ("rank-left-early", False, [2])


def test_a_hang_in_the_first_collective_leaves_no_entry_and_still_names_the_late_rank():
    first, second, third = (Gpu(rank) for rank in range(3))
    notice = verdict(first.view("all_reduce"), second.view("all_reduce"), third.view(activity="idle"))
    assert (notice.code, list(notice.ranks)) == ("rank-stuck", [2])


def test_entries_are_read_only_with_unfinished_work_and_never_during_a_capture():
    resting, capturing, _ = gpus()
    capturing.issue("all_reduce").registry.captures = 1
    assert [gpu.view().groups[0].issued for gpu in (resting, capturing)] == [1, 2]
    assert resting.entry_dumps == capturing.entry_dumps == 0


def test_calls_that_a_graph_captured_are_not_waited_for():
    ranks = gpus()
    for gpu in ranks:
        gpu.issue(f"recv {gpu.rank}<-{(gpu.rank + 1) % 3}")
        gpu.registry.graphs, gpu.registry.captured_at = True, time.time_ns()
        gpu.issue("all_reduce")
    assert "in all_reduce, and no rank is known to be missing" in verdict(*ranks).summary


def test_entries_that_may_point_to_freed_events_are_not_read(monkeypatch):
    monkeypatch.setitem(os.environ, "TORCH_NCCL_CUDA_EVENT_CACHE", "0")
    plain, graphed, _ = (gpu.issue("all_reduce") for gpu in gpus())
    graphed.registry.graphs = True
    for gpu in (plain, graphed):
        gpu.view(ending=Ending(0))
    assert (plain.entry_dumps, graphed.entry_dumps) == (1, 0)


def test_without_a_recorder_a_pipeline_of_sends_and_recvs_still_moves(monkeypatch):
    monkeypatch.setitem(os.environ, "TORCH_NCCL_BLOCKING_WAIT", "1")
    gpu = Gpu(0)
    monkeypatch.setattr(hooks, "registry", gpu.registry)
    gpu.view()
    before = gpu.recorder.progress()
    hooks._waiting(lambda work: True)(gpu.issue("recv 0<-1"))
    assert gpu.recorder.progress() != before


def test_under_blocking_wait_only_stacks_are_used_and_moves_are_still_seen(monkeypatch):
    monkeypatch.setitem(os.environ, "TORCH_NCCL_BLOCKING_WAIT", "1")
    first, second, third = gpus()
    first.view()
    before = first.recorder.progress()
    assert first.issue("broadcast").recorder.progress() != before
    notice = verdict(
        first.view("broadcast"), second.issue("all_reduce").view("all_reduce"), third.view(activity="idle")
    )
    assert (notice.is_error, list(notice.ranks), first.entry_dumps) == (False, [2], 0)
    assert "BLOCKING_WAIT" in first.recorder.unrecorded["nccl"]


def test_the_abort_of_nccls_watchdog_names_the_rank_that_never_came():
    first, second, third = gpus()
    first.issue("all_reduce").entries[-1]["time_created_ns"] -= 601 * 10**9
    words = ["SIGABRT came from the thread pt_nccl_watchdg, after an NCCL collective timeout of 600 s"]
    aborted = first.view(ending=Ending(signal="SIGABRT"), last_words=words)
    assert first.recorder.overdue == 600_000
    cause = explain_failure(job(aborted, second.issue("all_reduce").view(), third.view(activity="idle"))[1])
    assert (cause.code, cause.is_error, list(cause.ranks)) == ("rank-stuck", True, [2])


@pytest.mark.parametrize(("calls", "overdue"), [("a finished batch", 0), ("a recv", 600_000)])
def test_an_abort_is_called_a_timeout_only_if_a_call_is_overdue(calls, overdue):
    gpu = Gpu(0)
    if calls == "a recv":
        gpu.issue("recv 0<-1")
    else:
        gpu.issue("_broadcast_oop").issue("ALLGATHER_coalesced", done=True, step=0)
    for entry in gpu.entries:
        entry["time_created_ns"] -= 601 * 10**9
    gpu.view(ending=Ending(signal="SIGABRT"))
    assert gpu.recorder.overdue == overdue
