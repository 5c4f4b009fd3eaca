"""Without a Flight Recorder, a healthy job is left alone, and a note says what is not being watched."""

import pytest

from support.hangs.rig import run

STEADY = """
    for _ in range(12):
        time.sleep(0.3 if RANK == 0 else 0)
        dist.all_reduce(torch.ones(4))
"""
WAYS = {
    "by its variable": "os.environ['TORCH_FR_BUFFER_SIZE'] = '0'",
    "by its old variable": "os.environ['TORCH_NCCL_TRACE_BUFFER_SIZE'] = '0'",
    "behind the probe's back": "os.environ['TORCH_FR_BUFFER_SIZE'] = '9'; os.putenv('TORCH_FR_BUFFER_SIZE', '0')",
    "with no counters either": "os.environ['TORCH_FR_BUFFER_SIZE'] = '0'; "
    "torch._C._distributed_c10d.Backend._get_sequence_number_for_group = lambda _: 0; "
    "dist.Work.wait = dist.Work.wait.__wrapped__",
}


@pytest.mark.fires("watch-degraded")
@pytest.mark.parametrize("way", WAYS)
def test_a_job_that_moves_is_not_called_stuck(tmp_path, way):
    source = f"    {WAYS[way]}\n    join(){STEADY}"
    outcome = run(tmp_path, source, world=2, joined=False, notice_after=2, hang_timeout=2.5)
    assert outcome.succeeded and outcome.codes == ["watch-degraded"], (outcome.findings, outcome.log)


@pytest.mark.spares("watch-degraded")
def test_turning_the_recorder_on_does_not_show_in_the_scripts_environment(tmp_path):
    outcome = run(tmp_path, STEADY + "    assert not any('BUFFER_SIZE' in name for name in os.environ)", world=2)
    assert outcome.succeeded and not outcome.findings, (outcome.findings, outcome.log)
