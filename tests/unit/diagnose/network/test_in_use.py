"""What the ranks have done since preflight can clear a path that it found broken."""

import pytest
from msgspec import structs

from rankcall.diagnose.hang.rules import broken_path
from rankcall.diagnose.hang.wait_graph import Waits
from rankcall.diagnose.network.in_use import in_use
from rankcall.model.calls import Call, GroupView
from rankcall.model.codes import Code
from rankcall.model.finding import BrokenPath, Finding, PathEnd, Severity

from support.hangs.snapshots import job, rank


def stops(code, *views):
    path = BrokenPath("gloo", [PathEnd(0, 0, ""), PathEnd(1, 1, "")])
    warning = Finding(code=code, severity=Severity.WARNING, summary="", fix="", paths=[path])
    return broken_path(Waits(job(*views, suspects=[warning])[1])) is not None


@pytest.mark.parametrize("code", [Code.DATA_PATH_BLOCKED, Code.WRONG_INTERFACE, Code.ADDRESS_TRANSLATED])
def test_long_collective_is_not_stopped_once_gloo_has_connected_over_the_path(code):
    assert not stops(code, rank(0, 2, "all_reduce"), rank(1, 2, "all_reduce"))


@pytest.mark.parametrize(("done", "suspected"), [((True, True), False), ((True, False), True), ((False, False), True)])
def test_on_nccl_only_a_collective_that_both_ends_have_finished_clears_the_path(done, suspected):
    path = BrokenPath("nccl", [PathEnd(0, 0, ""), PathEnd(1, 1, "")])
    warning = Finding(code=Code.DATA_PATH_BLOCKED, severity=Severity.WARNING, summary="", fix="", paths=[path])
    groups = [GroupView(name="0", backend="nccl", calls=[Call(op="all_reduce", number=1, done=each)]) for each in done]
    views = [structs.replace(rank(number, 2), groups=[group], backends=["nccl"]) for number, group in enumerate(groups)]
    assert in_use(warning, views) is suspected


def test_a_connection_says_nothing_of_large_packets():
    assert stops(Code.MTU_MISMATCH, rank(0, 2, "all_reduce"), rank(1, 2, "all_reduce"))


def test_group_that_only_one_end_has_made_clears_nothing():
    forming = GroupView(name="0", backend="gloo", members=((0, 2, 1),), forming=True)
    late = structs.replace(rank(1, 2, "init_process_group"), groups=[forming])
    assert stops(Code.DATA_PATH_BLOCKED, rank(0, 2, "all_reduce"), late)
