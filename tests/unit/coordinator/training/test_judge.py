"""The judge on made-up samples: what it waits for, and what it makes of late, missing and foreign ones."""

import random

import msgspec
import pytest

from rankcall.coordinator.training import COMPARE, MAX_OPEN_ROUNDS, TrainingJudge
from rankcall.model.codes import Code
from rankcall.model.plan import Member, Plan
from rankcall.model.request import Policy
from rankcall.model.training import Batches, Bucket, Isolated, Lapse, Order, Part, Print, Sample, Spoilt

BUCKETS = [Bucket("embed.weight", "embed.weight", 1), Bucket("layers.0.weight", "layers.3.bias", 8)]


def judge(world=3, **policy):
    members = [Member(f"host{rank}", rank, 1) for rank in range(world)]
    return TrainingJudge(Plan(run_id="run", members=members, main_port=1, policy=Policy(**policy)))


def tell(to, samples, now=0):
    for sample in samples:
        to.heard(sample.rank, [msgspec.msgpack.decode(msgspec.msgpack.encode(sample), type=Sample)], now)
    return to.findings(now)


def stream(rank, steps, differs, kind="wrapped", key="a.1", size=3, calls=0, **facts):
    """One rank's samples. `differs(step)` says whether its second bucket is its own."""
    yield Part(rank=rank, key=key, signature=key[0], kind=kind, size=size, buckets=BUCKETS)
    for step in steps:
        weights = f"{step:04x}{rank + 1 if differs(step) else 0:04x}"
        yield Print(rank=rank, key=key, step=step, next=step + 1, calls=step + calls, weights=weights, **facts)


def job(steps, differs, odd=(2,), **options):
    return [
        sample
        for rank in range(3)
        for sample in stream(rank, steps, differs if rank in odd else lambda _: False, **options)
    ]


@pytest.mark.parametrize("seed", range(20))
def test_the_order_in_which_nodes_are_heard_does_not_change_the_finding(seed):
    samples, rng = job(range(1, 90), lambda step: step > 10, gradients="same"), random.Random(seed)
    queues = [[sample for sample in samples if sample.rank == rank] for rank in range(3)]
    mixed = [queues[rank].pop(0) for rank in rng.sample([each.rank for each in samples], len(samples))]
    [finding] = tell(judge(), mixed)
    assert [finding] == tell(judge(), samples)
    assert (finding.ranks, finding.nodes) == ([2], ["host2"])
    assert "some from layers.0.weight to layers.3.bias" in finding.evidence[1]
    assert "embed" not in finding.evidence[1]


def test_replicas_that_have_just_parted_are_told_only_if_the_job_has_completed():
    for completed in (False, True):
        to = judge()
        assert tell(to, job(range(1, 20), lambda step: step > 10)) == []
        assert len(to.finish(completed)) == completed


def test_replicas_that_have_met_again_are_left_alone_for_good():
    to = judge()
    assert tell(to, job(range(1, 200), lambda step: step not in (1, 50))) + to.finish(True) == []


def test_steps_are_not_compared_while_the_ranks_have_issued_different_numbers_of_collectives():
    to = judge()
    ahead = [sample for rank in range(3) for sample in stream(rank, range(1, 99), lambda _: True, calls=rank)]
    assert tell(to, ahead) + to.finish(True) == []


def test_under_no_sync_every_rank_must_say_that_nothing_has_crossed():
    to = judge()
    samples = job([1], lambda _: False) + job([90], lambda _: True, lapse=Lapse("no_sync", 1, 90))[1::2]
    assert tell(to, [*samples, *(Isolated(rank=rank, key="a.1", step=90) for rank in (0, 1))]) == []
    [finding] = tell(to, [Isolated(rank=2, key="a.1", step=90)])
    assert "no_sync" in finding.summary


def test_isolation_from_before_the_replicas_parted_does_not_count():
    to = judge()
    samples = job(range(1, 200), lambda step: step > 100, kind="outside")
    assert tell(to, [*samples, *(Isolated(rank=rank, key="a.1", step=60) for rank in range(3))]) == []


def test_a_rank_far_behind_is_still_compared():
    [finding] = tell(judge(), job(range(1, 3 * MAX_OPEN_ROUNDS), lambda step: step > 1))
    assert finding.code is Code.WEIGHTS_DIVERGED


def test_a_node_cannot_speak_for_another_nodes_rank():
    to = judge()
    to.heard(0, [Order(rank=1, step=9, sampler="DistributedSampler", has_epochs=True)], 0)
    assert to.finish(True) == []


def test_each_code_is_told_once_and_an_ignored_one_never():
    orders = [Order(rank=rank, step=9, sampler="DistributedSampler", has_epochs=True) for rank in range(3)]
    to = judge()
    assert (len(tell(to, orders)), tell(to, orders)) == (1, [])
    assert tell(judge(ignore=frozenset([Code.DATA_NOT_RESHUFFLED])), orders) == []


def spoilt(rank, loss_from):
    return Spoilt(rank=rank, after=87, step=116, loss_from=loss_from, first="weight", count=2, of=2)


def test_a_nan_waits_for_the_rank_that_it_came_from():
    to = judge()
    assert tell(to, [spoilt(0, 101), spoilt(1, 101)]) == to.findings(COMPARE - 1) == []
    [finding] = tell(to, [spoilt(2, 100)], COMPARE - 1)
    assert finding.ranks == [2]


def test_a_nan_in_every_loss_at_once_blames_no_rank_and_leaves_the_gradients_open():
    [finding] = tell(judge(), [spoilt(rank, 101) for rank in range(3)])
    assert finding.ranks == []
    assert "gradients or the update of step 100" in finding.evidence[-1]


def test_a_rank_that_never_reports_only_delays_the_warning():
    to = judge()
    assert tell(to, [spoilt(1, 100)]) == []
    assert [finding.ranks for finding in to.findings(COMPARE)] == [[1]]


@pytest.mark.parametrize(
    ("losses", "whole", "certainty"),
    [("aaa", False, "proven"), ("abc", True, "likely"), ("abc", False, None), (["", "", ""], False, None)],
)
def test_equal_batches_need_equal_losses_or_a_model_that_got_them_whole(losses, whole, certainty):
    same = {"group": "all", "size": 3, "step": 8, "count": 8, "batches": "same", "whole": whole}
    found = tell(judge(), [Batches(rank=rank, losses=losses[rank], **same) for rank in range(3)])
    assert [finding.certainty for finding in found] == [certainty] * bool(certainty)
