"""Failures that leave no traceback."""

import pytest

from rankcall.diagnose.crash import gpu_memory
from rankcall.diagnose.remedies import Remedy
from rankcall.model.finding import Certainty

from support.log_messages import DONE, STEPS, torchrun_fails
from support.logs import explain_text, verdict

NO_MODULES = "job.sh: line 3: module: command not found\n"


def task_exits(status):
    return f"srun: error: gpu-a: task 0: Exited with exit code {status}\n"


def cause_of(folder, log):
    return explain_text(folder, log).findings[0]


def test_flag_refused_by_a_program_whose_name_has_spaces(tmp_path):
    log = "My trainer: error: unrecognized arguments: --local-rank=0\n" + torchrun_fails(0, 2)
    assert "LOCAL_RANK" in cause_of(tmp_path, log).fix


@pytest.mark.parametrize(
    ("log", "fix"),
    [
        ("/a/job.sh: line 7: --epochs: command not found\n" + task_exits(127), "backslash"),
        ("job.sh: line 7: ./go.sh: Permission denied\n" + task_exits(126), "`./go.sh`"),
        ("job.sh: 7: trainer: not found\n" + task_exits(127), "`trainer`"),
        ("job.sh: line 7: MASTER_ADDR: unbound variable\n", "not set"),
        ("job.sh: line 7: syntax error near unexpected token `fi'\n", "quote"),
    ],
)
def test_shells_error_is_the_cause(tmp_path, log, fix):
    cause = cause_of(tmp_path, log)
    assert (cause.code, cause.certainty) == ("config-invalid", Certainty.PROVEN)
    assert "line 7 of job.sh" in cause.summary
    assert fix in cause.fix


def test_shells_error_that_the_script_went_on_after_is_not_proof(tmp_path):
    assert verdict(explain_text(tmp_path, NO_MODULES + STEPS + DONE + NO_MODULES)) is None
    assert cause_of(tmp_path, NO_MODULES + task_exits(1)).certainty is Certainty.LIKELY
    loader = "python: symbol lookup error: libx.so: undefined symbol: f\n"
    assert cause_of(tmp_path, NO_MODULES + loader + task_exits(127)).fix == Remedy.REBUILD.value


@pytest.mark.parametrize(
    ("line", "code", "fix"),
    [
        ("Training failed: CUDA out of memory.", "gpu-out-of-memory", gpu_memory.FIX),
        ('x INTERNAL ASSERT FAILED at "csrc/jit/ir.cpp":9, please report a bug', "rank-crashed", "in ir.cpp"),
        ("10:00:01 ERROR the folder /data/x does not exist", "rank-crashed", "what that message names"),
    ],
)
def test_printed_error_is_the_likely_cause_of_a_silent_exit(tmp_path, line, code, fix):
    chatter = "".join(f"worker {number} is closing its files\n" for number in range(20))
    cause = cause_of(tmp_path, f"{STEPS}{line}\n{chatter}{torchrun_fails(1, 1)}")
    assert (cause.code, cause.certainty, list(cause.ranks)) == (code, Certainty.LIKELY, [1])
    assert line in cause.summary
    assert fix in cause.fix


def test_metric_named_error_is_no_error(tmp_path):
    assert "printed" not in cause_of(tmp_path, "validation error: 0.25\n" + torchrun_fails(1, 1)).summary


def test_silent_abort_leads_with_memory_only_if_the_log_shows_it_short(tmp_path):
    short = "[W311 10:00:00.1 CUDACachingAllocator.cpp:1] expandable_segments: memory mapping failed with OOM\n"
    for before, first in [(short, "1. gpu-out-of-memory"), ("", "1. rank-stuck")]:
        evidence = cause_of(tmp_path, STEPS + before + torchrun_fails(1, -6)).evidence
        assert any(line.startswith(first) for line in evidence)


def test_damaged_heap_explains_an_abort_but_is_no_failure_by_itself(tmp_path):
    heap = "double free or corruption (!prev)\n"
    assert "compiled packages" in cause_of(tmp_path, STEPS + heap + torchrun_fails(1, -6)).fix
    assert verdict(explain_text(tmp_path, heap)) is None


def test_abort_on_a_driver_error_points_at_the_gpu(tmp_path):
    words = "terminate called after throwing an instance of 'c10::Error'\n  what():  CUDA driver error: unknown error\n"
    assert "Xid" in cause_of(tmp_path, STEPS + words + torchrun_fails(1, -6)).fix
