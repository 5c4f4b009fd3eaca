def test_status_shows_every_nodes_ranks_while_they_run_and_says_when_the_job_has_ended(bench):
    bench.script("import torch.distributed as dist; dist.init_process_group('gloo'); up(); hold()")
    runs = [bench.node(0), bench.node(1)]
    bench.pids(2)
    for _ in range(20):  # Ranks that have only just fallen asleep may differ in state, and then get a row each.
        asked = bench.start(f"status {runs[1].run_dir}")
        assert asked.wait() == 0
        if "0-1" in asked.stdout:
            break
    assert "0-1" in asked.stdout
    assert "job.py:" in asked.stdout
    bench.go()
    for run in runs:
        run.succeeds()
    late = bench.start(f"status {runs[1].run_dir}")
    assert (late.wait(), "has ended: ok" in late.stdout) == (1, True)


def test_status_finds_the_newest_job_by_itself(bench):
    bench.script("up(); hold()")
    env = {"RANKCALL_RUN_DIR": "", "XDG_STATE_HOME": str(bench.folder)}
    assert bench.start("status", env).wait() == 1
    bench.start("torchrun job.py", env)
    bench.pids(1)
    assert bench.start("status", env).wait() == 0
