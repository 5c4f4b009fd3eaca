"""Random programs: a legal one draws no error at any moment, and with one fault put in, the right rank is named."""

from collections import Counter

import pytest

from rankcall.coordinator.watchdog import Watchdog
from rankcall.diagnose.hang.rules import prove, silent_mismatch
from rankcall.diagnose.hang.wait_graph import Waits
from rankcall.diagnose.hang.ways_on import WayOn
from rankcall.model.request import Policy

from support.hangs import programs, rig
from support.hangs.simulator import Simulation, watch

CODES = {"exits": {"rank-left-early"}, "stuck": {"rank-stuck"}, "skipped": {"collective-mismatch", "rank-left-early"}}


def check_verdict(program, cause):
    assert cause is not None and cause.code in CODES.get(program.fault, {"collective-mismatch"}), cause
    if "cycle" in cause.summary:  # Each rank on a cycle has its part in it.
        assert program.culprit in cause.ranks, cause
    elif not cause.ranks and any("Gloo aborted" in line for line in cause.evidence):
        # A real abort can come while the rank that would make a majority still sleeps.
        assert any("No such call is known" in line for line in cause.evidence), cause
        assert any(program.culprit in place.ranks for place in cause.locations), cause
    else:
        assert list(cause.ranks) == [program.culprit], cause


def check_legal(seeds):
    for seed in seeds:
        simulation = Simulation(programs.legal(seed), seed)
        while simulation.move():
            # A call that could finish and has not stands for a slow network, a rank that is not picked for a delay.
            if simulation.rng.random() < 0.03:
                waits = Waits(simulation.snapshot())
                assert prove(waits) is None, seed
                assert silent_mismatch(waits) is None, seed
        assert all(rank.ended for rank in simulation.ranks), seed


def check_faulty(seeds):
    tried = Counter()
    for seed in seeds:
        if program := programs.faulty(seed):
            simulation = Simulation(program, seed)
            while simulation.move():
                pass
            said = watch(Watchdog(Policy(hang_timeout=8)), simulation.progress(), simulation.snapshot(), 0, 12)
            after, cause = said[-1]
            try:
                assert cause.is_error
                check_verdict(program, cause)
                assert program.fault == "stuck" or after < 8, "it was not proven"
            except AssertionError as error:
                raise AssertionError(f"seed {seed}: {program.fault} on rank {program.culprit}") from error
            tried[program.fault] += 1
    assert min(tried[fault] for fault in programs.FAULTS) >= len(seeds) // 30


def test_legal_programs_are_never_proven_to_hang():
    check_legal(range(1000))


def test_a_background_thread_is_always_seen_as_a_way_on():
    ways = Counter()
    for seed in range(150):
        simulation = Simulation(programs.with_a_way_on(seed, most_ranks=4), seed)
        while simulation.move():
            if simulation.rng.random() < 0.3 and (proof := prove(Waits(simulation.snapshot()))):
                ways[proof.way_on] += 1
        assert all(rank.ended for rank in simulation.ranks), seed
    assert None not in ways and ways[WayOn.BACKGROUND]


def test_one_fault_gets_the_right_rank():
    check_faulty(range(1400))


@pytest.mark.slow
def test_many_more_programs():
    check_legal(range(1000, 6000))
    check_faulty(range(1400, 8400))


def seeds(quick, slow):
    return [*quick, *(pytest.param(seed, marks=pytest.mark.slow) for seed in slow)]


@pytest.mark.parametrize("seed", seeds(range(3), range(3, 40)))
def test_a_legal_program_runs_to_its_end_on_real_ranks(tmp_path, seed):
    program = programs.legal(seed, most_ranks=4)
    outcome = rig.run(tmp_path, programs.script(program), program.world, notice_after=60)
    assert outcome.succeeded and not outcome.findings, (outcome.findings, outcome.log)


@pytest.mark.parametrize("seed", seeds(range(2), range(2, 16)))
def test_a_program_with_a_way_on_runs_to_its_end_on_real_ranks(tmp_path, seed):
    program = programs.with_a_way_on(seed, most_ranks=4)
    outcome = rig.run(tmp_path, programs.script(program), program.world, notice_after=60)
    assert outcome.succeeded and set(outcome.codes) <= {"rank-stuck"}, (outcome.findings, outcome.log)


FAULTY = [seed for seed in range(80) if programs.faulty(seed, most_ranks=4)]


@pytest.mark.parametrize("seed", seeds(FAULTY[:4], FAULTY[4:]))
def test_a_faulty_program_gets_the_right_rank_on_real_ranks(tmp_path, seed):
    program = programs.faulty(seed, most_ranks=4)
    timeout = 8 if program.fault == "stuck" else None
    check_verdict(program, rig.run(tmp_path, programs.script(program), program.world, hang_timeout=timeout).cause)
