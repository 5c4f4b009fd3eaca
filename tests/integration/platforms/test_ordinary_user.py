import pytest

from integration.platforms import stories

pytestmark = pytest.mark.slow

HAS_NO_RIGHTS = """
import ctypes, shutil
assert os.geteuid() != 0 and not shutil.which("py-spy")
assert ctypes.CDLL(None).ptrace(0, 0, 0, 0) == -1  # PTRACE_TRACEME, which needs no rights at all.
"""


def test_stall_and_hang_are_named_without_root_or_ptrace(user_bench):
    bench, as_user = user_bench
    bench.script(HAS_NO_RIGHTS + stories.TRAINS + stories.STALLS + stories.HANGS)
    runs = [bench.node(node, "--notice_after 1", **as_user) for node in range(2)]
    stories.see_stall_out(bench, runs[0])
    for run in runs:
        stories.see_hang_named(bench, run)
        assert "watch-degraded" not in run.codes
        assert run.run_dir.stat().st_mode & 0o077 == 0
