"""What the ranks' earlier calls show: calls that differed and finished, and where a rank fell out of step."""

import pytest

from support.hangs.rig import run

STEPS = """
    for step in range(30):
        if RANK == 0:
            dist.broadcast(torch.ones(1), 0)
        else:
            dist.broadcast(torch.zeros(1), 0)
        dist.all_reduce(torch.ones(1))
"""


def test_an_extra_call_of_the_same_shape_is_led_with_although_the_job_hangs_later(tmp_path):
    source = """
        for step in range(40):
            if (RANK, step) == (1, 7):
                dist.all_reduce(torch.ones(1))  # blame
            dist.all_reduce(torch.ones(1))
            dist.all_reduce(torch.ones(1))
        dist.barrier()
    """
    outcome = run(tmp_path, source)
    first = outcome.cause.locations[0]
    assert ({first.line}, list(first.ranks)) == (outcome.marked(), [1]), outcome.cause
    assert "#15:" in outcome.cause.evidence[0]


def test_two_lines_for_one_call_are_no_shift(tmp_path):
    outcome = run(tmp_path, STEPS + "    dist.barrier() if RANK else dist.all_reduce(torch.ones(1))  # blame")
    assert outcome.lines(outcome.cause) == outcome.marked()


@pytest.mark.fires("collective-mismatch")
def test_calls_that_differed_long_before_the_end_are_a_warning(tmp_path):
    differs = "    dist.all_reduce(torch.ones(4, dtype=torch.int32 if RANK == 1 else None))  # blame\n"
    outcome = run(tmp_path, STEPS + differs + STEPS)
    [warning] = outcome.findings
    assert outcome.succeeded and (list(warning.ranks), outcome.lines(warning)) == ([1], outcome.marked())
