"""When the watchdog looks, speaks and stops a job. Time is simulated."""

import random

import pytest
from msgspec import structs

from rankcall.coordinator.stragglers import WINDOW, StragglerDetector
from rankcall.coordinator.watchdog import Watchdog
from rankcall.model.codes import Code
from rankcall.model.failures import Ending
from rankcall.model.ranks import Absence, Progress, RankView
from rankcall.model.request import Policy
from rankcall.report.terminal import render

from support.hangs.simulator import watch
from support.hangs.snapshots import job, rank


def waiting_for_rank_2(**facts):
    return job(rank(0, 3, "barrier"), rank(1, 3, "barrier"), rank(2, 3, at=20, **facts))


def times(said):
    return [round(after) for after, _ in said]


def test_a_mismatch_stops_the_job_within_two_seconds():
    mismatch = job(rank(0, 3, "all_gather"), rank(1, 3, "barrier"), rank(2, 3, "barrier"))
    [(after, cause)] = watch(Watchdog(Policy()), *mismatch, 0, 10)
    assert after < 2 and cause.is_error and list(cause.ranks) == [0]


def test_one_look_is_no_proof_while_a_rank_still_moves():
    watchdog = Watchdog(Policy())
    for moves in range(20):
        _, snapshot = job(rank(0, 2, "all_gather", moves=moves), rank(1, 2, "barrier"))
        assert not any(finding.is_error for finding in watchdog.judge(snapshot, moves))


def test_a_mismatch_waits_a_little_for_a_majority_and_then_does_without():
    early = job(rank(0, 3, "all_gather"), rank(1, 3, "barrier"), rank(2, 3))
    [(after, cause)] = watch(Watchdog(Policy()), *early, 0, 20)
    assert 5 <= after < 7 and cause.code == "collective-mismatch" and not cause.ranks


def test_an_ignored_proof_stops_nothing():
    mismatch = job(rank(0, 2, "all_gather"), rank(1, 2, "barrier"))
    said = watch(Watchdog(Policy(ignore=frozenset([Code.COLLECTIVE_MISMATCH]))), *mismatch, 0, 20)
    assert not any(finding.is_error for _, finding in said)


@pytest.mark.spares("rank-stuck")
def test_a_short_wait_draws_no_notice():
    assert watch(Watchdog(Policy()), *waiting_for_rank_2(), 0, 4.5) == []


@pytest.mark.fires("rank-stuck")
def test_an_idle_rank_is_named_after_five_seconds_and_then_ever_more_rarely():
    said = watch(Watchdog(Policy()), *waiting_for_rank_2(), 0, 3600)
    assert times(said)[0] == 5 and 4 <= len(said) <= 7
    assert {(finding.code, finding.severity, *finding.ranks) for _, finding in said} == {("rank-stuck", "warning", 2)}
    assert len({finding.key for _, finding in said}) == 1


@pytest.mark.fires("rank-busy")
def test_a_rank_tokenizing_for_an_hour_is_told_after_thirty_seconds_and_not_stopped():
    said = watch(Watchdog(Policy()), *waiting_for_rank_2(activity="working"), 0, 3600)
    assert times(said)[0] == 30
    assert {(finding.code, finding.severity) for _, finding in said} == {("rank-busy", "warning")}


def test_notice_after_sets_both_times():
    assert times(watch(Watchdog(Policy(notice_after=2)), *waiting_for_rank_2(activity="working"), 0, 5)) == [2]
    assert times(watch(Watchdog(Policy(notice_after=60)), *waiting_for_rank_2(), 0, 100)) == [60]


@pytest.mark.parametrize(
    ("activity", "code"), [("idle", "rank-stuck"), ("working", "rank-busy"), ("stopped", "rank-frozen")]
)
def test_hang_timeout_makes_the_notice_an_error(activity, code):
    after, cause = watch(Watchdog(Policy(hang_timeout=100)), *waiting_for_rank_2(activity=activity), 0, 200)[-1]
    assert (round(after), cause.is_error, cause.code, list(cause.ranks)) == (100, True, code, [2])


def test_hang_timeout_spares_a_wait_for_ranks_that_go_on_communicating():
    said = watch(Watchdog(Policy(hang_timeout=10)), *waiting_for_rank_2(still=0.1), 0, 60)
    assert not any(finding.is_error for _, finding in said)


def test_the_time_that_a_whole_job_was_suspended_does_not_count():
    watchdog = Watchdog(Policy(hang_timeout=60))
    assert watch(watchdog, *waiting_for_rank_2(), 0, 1) == []
    assert watch(watchdog, *waiting_for_rank_2(), 7200, 3) == []


def test_one_line_says_that_the_job_moves_again_and_the_same_place_is_not_told_twice():
    watchdog, said = Watchdog(Policy()), []
    for step in range(5):
        views = [rank(0, 2, "barrier", moves=2 * step), rank(1, 2, at=20, moves=2 * step)]
        said += watch(watchdog, *job(*views), 10 * step, 8)
        said += watch(watchdog, *job(*(rank(number, 2, moves=2 * step + 1) for number in (0, 1))), 10 * step + 8, 2)
    assert [(finding.severity, finding.code) for _, finding in said] == [
        ("warning", "rank-stuck"),
        ("note", "rank-stuck"),
    ]


@pytest.mark.fires("node-lost")
def test_a_wait_while_a_node_is_out_of_reach_names_the_node():
    cut_off = job(rank(0, 2, "all_reduce"), world=2, absent=[Absence("node1", [1], closed=False)])
    (noticed, notice), *_, (stopped, cause) = watch(Watchdog(Policy(hang_timeout=20)), *cut_off, 0, 30)
    assert (round(noticed), notice.code, notice.is_error, notice.nodes) == (5, "node-lost", False, ["node1"])
    assert (round(stopped), cause.code, cause.is_error, cause.ranks) == (20, "node-lost", True, ())


@pytest.mark.spares("node-lost")
def test_a_closed_control_link_alone_says_nothing():
    running = job(rank(0, 2), world=2, absent=[Absence("node1", [1], closed=True)])
    assert watch(Watchdog(Policy(hang_timeout=5)), *running, 0, 30) == []


def test_a_watchdog_that_takes_over_counts_the_wait_from_its_start():
    progress, snapshot = waiting_for_rank_2()
    progress = [structs.replace(report, waited=3) for report in progress]
    assert times(watch(Watchdog(Policy()), progress, snapshot, 0, 5)) == [2]


def test_without_probes_a_stopped_rank_is_still_named():
    unprobed = job(RankView(rank=0, host="a", stale=True), RankView(rank=1, host="a", stale=True, activity="stopped"))
    [(_, notice)] = watch(Watchdog(Policy()), *unprobed, 0, 8)
    assert (notice.code, list(notice.ranks)) == ("rank-frozen", [1])


@pytest.mark.parametrize(("other", "told"), [({"ending": Ending(0)}, [30]), ({}, [])])
def test_a_wedged_rank_that_nobody_waits_for_is_told_once_and_only_after_the_others_have_ended(other, told):
    (first, second), snapshot = job(rank(0, 2, **other), RankView(rank=1, host="a", stale=True, activity="idle"))
    said = watch(Watchdog(Policy(hang_timeout=10)), [first, structs.replace(second, wedged=True)], snapshot, 0, 300)
    assert times(said) == told and not any(finding.is_error for _, finding in said)


def test_a_job_that_waits_two_seconds_at_every_step_rarely_gets_a_snapshot():
    watchdog, looks = Watchdog(Policy()), 0
    for tick in range(6000):
        step, now = tick // 25, tick / 10
        progress, snapshot = job(rank(0, 2, "barrier" if tick % 25 > 3 else None, moves=step), rank(1, 2, moves=step))
        watchdog.heard(progress, now)
        if watchdog.wants_snapshot(now):
            looks += 1
            assert watchdog.judge(snapshot, now) == []
    assert looks <= 12


def paced(shares, seconds, moves_every=0.2):
    """What is said of ranks that are found waiting in these shares of their samples."""
    watchdog, rng, waits, said = Watchdog(Policy()), random.Random(0), [0] * len(shares), []
    for sample in range(1, seconds * 5):
        waits = [count + (rng.random() < share) for count, share in zip(waits, shares, strict=True)]
        moves = int(sample / 5 / moves_every)
        watchdog.heard([Progress(r, moves, samples=sample, waits=count) for r, count in enumerate(waits)], sample / 5)
        said += watchdog.remarks(sample / 5)
    return said


@pytest.mark.fires("rank-slow")
@pytest.mark.parametrize("moves_every", [0.2, 6])
def test_a_steadily_slow_rank_is_named_once(moves_every):
    [notice] = paced([0.5, 0.5, 0.05, 0.5], 300, moves_every)
    assert (notice.code, notice.severity, notice.ranks) == ("rank-slow", "warning", [2])


@pytest.mark.spares("rank-slow")
def test_chance_and_one_long_wait_make_no_rank_slow():
    assert paced([0.5] * 64, 1800) == []
    assert paced([1, 1, 0], 300, moves_every=1000) == []


def named_in(windows):
    """The windows, of 40 samples, at whose end a rank is called slow. Each gives how often every rank was waiting."""
    detector, totals, named = StragglerDetector(), [0, 0], []
    for number, waits in enumerate([(0, 0), *windows]):
        totals = [total + more for total, more in zip(totals, waits, strict=True)]
        reports = {r: Progress(r, 9 * number, samples=40 * number + 1, waits=total) for r, total in enumerate(totals)}
        if detector.check(reports, number * WINDOW):
            named.append(number)
    return named


def test_a_narrow_gap_must_last_longer_than_a_wide_one():
    assert named_in([(30, 2)] * 9) == [3]
    assert named_in([(26, 14)] * 9) == [5]


@pytest.mark.parametrize("fault", ["mismatch", "stuck"])
def test_a_verdict_on_sixteen_thousand_ranks_fits_a_screen(fault):
    world, odd = 16_384, range(5, 16_384, 400)
    culprit = {"mismatch": {"op": "all_gather", "at": 20}, "stuck": {"at": 20}}[fault]
    views = [rank(n, world, **(culprit if n in odd else {"op": "barrier"})) for n in range(world)]
    progress, snapshot = job(*views)
    watchdog = Watchdog(Policy(hang_timeout=2))
    watchdog.heard(progress, 0)
    cause = [*watchdog.judge(snapshot, 2), *watchdog.judge(snapshot, 3)][0]
    text = render(cause)
    assert list(cause.ranks) == list(odd)
    assert text.count("\n") < 24 and len(text) < 2000


def test_a_job_that_runs_is_audited_soon_and_then_ever_more_rarely():
    watchdog, audits = Watchdog(Policy()), []
    for second in range(-1, 1600):
        watchdog.heard([Progress(each, moves=second + 1) for each in range(2)], second)
        if watchdog.wants_snapshot(second):
            audits.append(second)
            assert not watchdog.judge(job(rank(0, 2), rank(1, 2))[1], second)
    assert audits == [20, 80, 320, 920, 1520]
