"""`rankcall explain` as a real command."""

import gzip
import json
import subprocess

from support.logs import HERE, explain

PORT_TAKEN = HERE / "composed" / "port-taken.log"


def test_gzip_on_standard_input_is_explained_with_status_zero():
    done = subprocess.run(
        ["rankcall", "explain", "-", "--json"], input=gzip.compress(PORT_TAKEN.read_bytes()), capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")
    assert json.loads(done.stdout)["findings"][0]["code"] == "port-in-use"


def test_reused_run_folder_does_not_give_the_earlier_runs_failure(bench):
    bench.script("pass")
    assert bench.start("launch --run_dir same --num_processes none job.py").wait() == 2
    assert bench.start("launch --run_dir same --cpu job.py").wait() == 0
    assert len(list(bench.folder.glob("same/nodes/*/report.json"))) == 2
    assert explain(bench.folder / "same").outcome == "ok"
