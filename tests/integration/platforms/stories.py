"""Two-rank jobs that every platform must get right. The scripts run on Python 3.8."""

from support.launching import until

TRAINS = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
for _ in range(3):
    model(torch.randn(2, 4)).sum().backward()
"""
STALLS = """
if RANK == 1:
    import ctypes
    os.mkfifo("pipe")
    ctypes.PyDLL(None).open(b"pipe", os.O_RDONLY)  # Holds the GIL, so the probe cannot answer.
dist.all_reduce(torch.ones(1))
"""
HANGS = """
if RANK == 0:
    dist.broadcast(torch.ones(1), src=1)
dist.barrier()
"""
CRASHES = """
if RANK == 1:
    {}["labels"]
dist.barrier()
"""


def lines(finding):
    return {(place["rank"], place["line"]) for place in finding["locations"] if place["file"].endswith("job.py")}


def see_stall_out(bench, run):
    """Rank 1's stall draws a notice with its line, and the job goes on afterwards."""

    def notices():
        assert run.process.poll() is None, run.stderr
        return [finding for finding in run.report["findings"] if (1, bench.line_of("PyDLL")) in lines(finding)]

    notice = until(notices)[0]
    assert (notice["code"], notice["ranks"]) == ("rank-stuck", [1])
    assert notice["severity"] != "error"
    (bench.folder / "pipe").write_text("")


def see_hang_named(bench, run):
    cause = run.fails("collective-mismatch")
    assert lines(cause) == {(0, bench.line_of("dist.broadcast")), (1, bench.line_of("dist.barrier"))}


def see_crash_named(bench, run):
    cause = run.fails("rank-crashed")
    assert cause["ranks"] == [1]
    assert (1, bench.line_of('"labels"')) in lines(cause)
