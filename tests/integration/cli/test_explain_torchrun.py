"""`explain` on what the installed torchrun prints and dumps."""

import subprocess

import pytest

from support.logs import explain, verdict

SCRIPT = """
import sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(3))
with open(f"{sys.argv[1]}/trace_{dist.get_rank()}", "wb") as dump:
    dump.write(torch._C._distributed_c10d._dump_fr_trace(True, True, False))
with open(f"{sys.argv[2]}/trace_{dist.get_rank()}.json", "wb") as dump:
    dump.write(torch._C._distributed_c10d._dump_fr_trace_json(True, False))
dist.barrier()
if dist.get_rank() == 1:
    raise KeyError("labels")
dist.barrier()
"""


@pytest.mark.slow
def test_installed_torchruns_output_and_dumps_are_understood(tmp_path):
    script, pickles, jsons = tmp_path / "train.py", tmp_path / "pickles", tmp_path / "jsons"
    script.write_text(SCRIPT)
    pickles.mkdir()
    jsons.mkdir()
    with (tmp_path / "job.log").open("wb") as log:
        command = ["torchrun", "--standalone", "--nproc_per_node=2", script, pickles, jsons]
        subprocess.run(command, stdout=log, stderr=log, timeout=500)
    report = explain(tmp_path / "job.log")
    assert verdict(report) == ("rank-crashed", [1])
    assert report.findings[0].locations[0].text == 'raise KeyError("labels")'
    assert verdict(explain(pickles)) is verdict(explain(jsons)) is None
