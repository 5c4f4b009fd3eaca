"""`job-slowed` on real ranks, for jobs without an optimizer and for garbage collection. The jobs mostly sleep."""

import json

import pytest

from support.launching import until

pytestmark = pytest.mark.slow

# Rank 0's clock tells all ranks when the second part of the job begins, and when it ends.
START = """
    import gc, queue, threading
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    began = time.time()

    def part():
        seconds = torch.tensor(time.time() - began)
        dist.broadcast(seconds, 0)
        return 1 if seconds < 45 else 2 if seconds < 100 else 0
"""

BY_HAND = """
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    while now := part():
        time.sleep(0.4 if (now, RANK) == (2, 1) else 0.05)  # reading
        time.sleep(0.15)
        model(torch.randn(4, 8)).square().mean().backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.01 * weight.grad
        model.zero_grad()
"""

PHASES = {
    "evaluation": """
    def forward():
        time.sleep(0.1)
    while part() == 1:
        forward()
        for _ in range(8):
            dist.all_reduce(torch.ones(4))
    while part():
        forward()
    """,
    "flag": """
    while now := part():
        time.sleep(0.2)
        for _ in range(8 if now == 1 else 0):
            dist.all_reduce(torch.ones(4))
    """,
    "server": """
    requests = queue.Queue()
    def clients():
        while time.sleep(0.1 if time.time() < began + 45 else 0.3) is None:
            requests.put(1)
    threading.Thread(target=clients, daemon=True).start()
    while part():
        requests.get()
        time.sleep(0.05)
    """,
}

COLLECTS = """
    weight = torch.nn.Parameter(torch.ones(1))
    optimizer, kept = torch.optim.SGD([weight], 0.1), []
    while now := part():
        if now == 2 and not kept:
            kept = [kept] * 40_000_000
            if "freeze" in sys.argv:
                gc.freeze()
                gc.collect()
        batch = [[] for _ in range(90_000)]  # allocates
        time.sleep(0.2)
        weight.sum().backward()
        optimizer.step()
"""


@pytest.mark.fires("job-slowed")
def test_job_that_updates_by_hand_has_a_pace_and_its_slow_line_is_found(bench):
    bench.script(START + BY_HAND)
    run = bench.start("torchrun --standalone --nproc_per_node 2 --stop_on job-slowed job.py")

    def paces():
        status = bench.start(f"status --json {run.run_dir}")
        return json.loads(status.stdout)["ranks"] if status.wait() == 0 else []

    until(lambda: any(pace["collectives_per_second"] for pace in paces()))
    top = bench.start(f"top {run.run_dir}")
    assert top.wait() == 0 and "collectives/s" in top.stdout and "calls/s" in top.stdout
    cause = run.fails("job-slowed")
    assert ([place["line"] for place in cause["locations"]], cause["ranks"]) == ([bench.line_of("# reading")], [1])


@pytest.mark.spares("job-slowed")
def test_collectives_that_come_more_rarely_in_another_phase_are_no_slowdown(bench):
    runs = []
    for name, body in PHASES.items():
        bench.script(START + body, f"{name}.py")
        runs.append(bench.start(f"torchrun --standalone {name}.py"))
    until(lambda: all(run.process.poll() is not None for run in runs), 200)
    assert ["job-slowed" in run.succeeds().codes for run in runs] == [False] * len(PHASES)


@pytest.mark.fires("job-slowed")
def test_garbage_collection_is_named_and_its_remedy_works(bench):
    bench.script(START + COLLECTS)
    slowed, cured = (bench.start(f"torchrun --standalone --stop_on job-slowed job.py {fix}") for fix in ("", "freeze"))
    cause = slowed.fails("job-slowed")
    assert "garbage collector" in cause["evidence"][1] and "gc.freeze()" in cause["fix"]
    assert [place["line"] for place in cause["locations"]] == [bench.line_of("# allocates")]
    cured.succeeds()
