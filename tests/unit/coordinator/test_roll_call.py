import random

import pytest

from rankcall.coordinator.roll_call import RollCallState
from rankcall.model.codes import Code
from rankcall.model.rendezvous import NodeInfo
from rankcall.model.request import Policy, Shape
from rankcall.model.setting import Origin, Setting
from rankcall.wire.messages import Agreed, Beat, OtherJob, Stop, Waiting


def info(host, node_rank, nodes=3, ranks=1, port=29500, **more):
    shape = Shape(
        nodes=Setting(nodes, Origin("file", "num_machines", f"{host}.yaml", 4)),
        node_rank=Setting(node_rank),
        ranks=Setting(ranks),
        main_port=Setting(port),
    )
    return NodeInfo(nonce=host, host=host, shape=shape, **more)


def roll_of(main, *others):
    roll = RollCallState(main, run_id="run", key="key", main_port=29500, control_port=1)
    for link, other in enumerate(others, 1):
        roll.joined(link, other, "198.51.100.1", 0)
    return roll


def said(sends, kind):
    return [(to, message) for to, message in sends if isinstance(message, kind)]


@pytest.mark.parametrize("seed", range(50))
def test_any_order_of_arrival_gives_each_rank_one_seat(seed):
    chance = random.Random(seed)
    nodes = chance.randint(2, 30)
    infos = [info(f"n{n:02}", chance.choice([n, None]), nodes, chance.randint(1, 8)) for n in range(nodes)]
    roll, arrivals, sends = roll_of(infos[0]), chance.sample(range(1, nodes), nodes - 1), []
    for link in arrivals:
        assert roll.plan is None
        sends = roll.joined(link, infos[link], "", 0)
    assert [member.host for member in roll.plan.members] == [each.host for each in infos]
    assert [rank for member in roll.plan.members for rank in member.ranks] == list(range(roll.plan.world))
    assert [(to, message.node) for to, message in said(sends, Agreed)] == [(n, n) for n in range(nodes)]


@pytest.mark.fires("duplicate-node-rank")
def test_duplicate_is_reported_before_the_rest_have_come_and_latecomers_hear_of_it():
    roll = roll_of(info("a", 0, 4), info("b", 1, 4), info("c", 1, 4))
    ((_, stop),) = said(roll.tick(1), Stop)
    assert (stop.cause.code, stop.cause.nodes) == (Code.DUPLICATE_NODE_RANK, ["b", "c"])
    assert roll.expects_latecomers
    assert said(roll.joined(3, info("d", 3, 4), "", 1), Stop) == [(3, stop)]
    assert not roll.expects_latecomers


@pytest.mark.spares("duplicate-node-rank")
def test_node_that_dials_again_is_not_its_own_duplicate():
    roll = roll_of(info("a", 0), info("b", 1), info("b", 1))
    roll.left(1)
    roll.joined(3, info("c", 2), "", 0)
    assert roll.order == [0, 2, 3]


def test_host_that_fell_silent_gives_up_its_rank():
    roll = roll_of(info("a", 0), info("b", 1))
    assert roll.tick(60)[0] == (1, None)
    roll.joined(2, info("rebooted", 1), "", 60)
    roll.joined(3, info("c", 2), "", 60)
    assert roll.plan


def test_minority_is_blamed_for_a_mismatch_and_all_values_are_quoted():
    cause = roll_of(info("a", 0), info("b", 1), info("c", 2, nodes=4)).stop.cause
    assert (cause.code, cause.nodes) == (Code.CONFIG_MISMATCH, ["c"])
    assert "c: 4 (num_machines in c.yaml:4)" in cause.evidence


@pytest.mark.parametrize("clash", [{"node_rank": 0}, {"node_rank": 1, "nodes": 5}])
def test_conflicting_node_with_another_command_is_turned_away_alone(clash):
    roll = roll_of(info("a", 0))
    sends = roll.joined(1, info("x", command="theirs", **clash), "", 0)
    assert [to for to, _ in said(sends, Stop)] == [1]
    assert (roll.stop, roll.seats(1)) == (None, False)


def test_visitor_that_came_first_gives_its_seat_to_the_jobs_own_node():
    roll = roll_of(info("a", 0), info("x", 1, command="theirs"))
    ((to, stop),) = said(roll.joined(2, info("b", 1), "", 0), Stop)
    assert (to, stop.cause.nodes) == (1, ["x"])
    roll.joined(3, info("c", 2), "", 0)
    assert [member.host for member in roll.plan.members] == ["a", "b", "c"]


def test_nodes_with_arguments_of_their_own_form_a_job():
    roll = roll_of(info("a", 0), info("b", 1, command="rank 1"), info("c", 2, command="server", script="server"))
    assert roll.plan and roll.with_another_script() == {2}


@pytest.mark.parametrize("odd", [{"job": "other"}, {"ranks": 10**9}, {"ranks": 0}, {"node_rank": 3}, {"node_rank": -1}])
def test_stranger_gets_no_seat(odd):
    roll = roll_of(info("a", 0))
    assert said(roll.joined(1, info(**{"host": "x", "node_rank": 1, **odd}), "", 0), OtherJob)
    assert not roll.seats(1)


@pytest.mark.fires("port-mismatch")
def test_port_mismatch_is_told_at_once_and_left_to_the_join_timeout():
    roll = roll_of(info("a", 0))
    for second in range(800):
        assert roll.asked(info("b", 1, port=1234), second)
        told = [message.reason.summary for _, message in roll.tick(second)]
        assert told == ["a listens on port 29500, but b dials port 1234"] * (second == 0)


@pytest.mark.spares("port-mismatch")
def test_look_alike_job_beside_ours_ends_nothing():
    roll = roll_of(info("a", 0))
    assert not roll.asked(info("x", 1, port=1234, identity="another script"), 0)
    assert roll.asked(info("twin", 1, port=1234), 0)
    roll.joined(1, info("b", 1), "", 1)
    assert not roll.asked(info("twin", 1, port=1234), 2)
    roll.heard(1, Beat(), 99)
    ((_, waiting),) = said(roll.tick(100), Waiting)
    assert waiting.reason.code is Code.NODE_MISSING


def test_user_who_stopped_the_mistyped_node_has_time_to_mend_it():
    roll = roll_of(info("a", 0))
    roll.asked(info("b", 1, port=1234), 0)
    assert not said(roll.tick(600), Stop)


def test_setting_on_any_node_applies_to_the_job():
    careful = Policy(
        hang_timeout=60, ignore=frozenset([Code.ENV_TYPO]), stop_on=frozenset([Code.RANK_SLOW]), no_preflight=True
    )
    assert roll_of(info("a", 0, 2), info("b", 1, 2, policy=careful)).plan.policy == careful


def test_node_that_claims_rank_0_beside_a_c10d_main_node_is_a_duplicate():
    cause = roll_of(info("a", None, 2), info("b", 0, 2)).stop.cause
    assert (cause.code, cause.nodes) == (Code.DUPLICATE_NODE_RANK, ["a", "b"])
    assert cause.evidence[0].startswith("a: 0 (under c10d")
