import json
import shutil
import subprocess

from support.servers import JOBS, TIMEOUT


def test_a_range_of_nodes_runs_the_real_torchelastic_under_watch(tmp_path):
    shutil.copy(JOBS / "tell.py", tmp_path)
    flags = "--nnodes 1:2 --rdzv_backend c10d --rdzv_endpoint 127.0.0.1:0 --rdzv_conf last_call_timeout=1"
    command = f"rankcall torchrun --run_dir run {flags} --local_addr 127.0.0.1 --nproc_per_node 2 tell.py --lr 1"
    done = subprocess.run(command.split(), cwd=tmp_path, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 0, done.stderr
    rank = json.loads((tmp_path / "rank-1.json").read_text())
    assert rank["argv"] == ["--lr", "1"]
    assert "torchelastic_" in rank["env"]["TORCHELASTIC_ERROR_FILE"]
    assert json.loads((tmp_path / "run/report.json").read_text())["outcome"] == "ok"
