"""Real runs are recorded, and `rankcall explain --replay` judges them again."""

import json
import subprocess
import zlib

import pytest

from support.launching import until

MISMATCH = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    if RANK == 0:
        dist.all_reduce(torch.ones(len("hunter2-hunter2")))
    dist.barrier()
"""


def replayed(run):
    (run.run_dir / "report.json").unlink()
    command = ["rankcall", "explain", "--replay", "--json", run.run_dir]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def recording(run):
    paths = sorted(run.run_dir.glob("nodes/*/events/*.gz"))
    return "".join(zlib.decompressobj(31).decompress(path.read_bytes()).decode() for path in paths)


@pytest.mark.parametrize("start", ["torchrun", "watch -- torchrun --standalone"])
def test_hang_replays_to_its_verdict_without_the_report_and_holds_no_secret(bench, start):
    bench.script(MISMATCH)
    run = bench.start(f"{start} --nproc_per_node 2 job.py", {"MY_TOKEN": "hunter2-hunter2", "RANKCALL_DEBUG": "1"})
    live = run.fails("collective-mismatch")
    assert "rankcall.agent.rendezvous.session: received Stop" in run.stderr
    assert "dist.all_reduce(" in recording(run) and "hunter2" not in recording(run) + run.stderr
    assert replayed(run)["findings"][0] == live


def test_restarted_run_replays_to_its_attempts_and_its_success(bench):
    bench.script("sys.exit(3 * (os.environ['TORCHELASTIC_RESTART_COUNT'] == '0'))")
    run = bench.start("torchrun --max_restarts 1 job.py").succeeds()
    attempts, report = run.report["attempts"], replayed(run)
    assert (report["outcome"], report["attempts"]) == ("ok", attempts) and len(attempts) == 1
    assert "rankcall.agent" not in run.stderr


def test_recording_survives_a_killed_launcher(bench):
    bench.script("up(); hold()")
    run = bench.start("torchrun job.py")
    bench.pids(1)
    until(lambda: '"Beat"' in recording(run))
    run.process.kill()
    until(lambda: '"Ended"' in recording(run) and not list(run.run_dir.glob("nodes/*/agent.json")))
    assert '"Beat"' in recording(run)
    assert replayed(run)["findings"][0]["code"] == "node-lost"
