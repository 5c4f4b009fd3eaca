import pytest
from rich.console import Console

from rankcall.diagnose.job.status import rows
from rankcall.model.calls import Frame
from rankcall.model.finding import Report
from rankcall.model.nodes import GpuStatus, NodeView
from rankcall.model.ranks import JobSnapshot, RankView
from rankcall.model.status import JobStatus, Pace
from rankcall.report import top


def job_of_1024_ranks():
    """Rank 700 is stuck, and the others are spread over 40 lines."""
    lines = [
        Frame("/job/train.py", 900 if rank == 700 else 100 + rank % 40, text="x = a[b]\x1b[2J") for rank in range(1024)
    ]
    views = [
        RankView(rank=rank, host=f"gpu-{rank // 8:03}", stack=[line], activity="idle" if rank == 700 else "working")
        for rank, line in enumerate(lines)
    ]
    gpu = GpuStatus(index=0, utilization=97, memory_used=71 << 30, temperature=64)
    snapshot = JobSnapshot(
        world=1024, ranks=views, nodes=[NodeView(host=f"gpu-{n:03}", gpus=[gpu]) for n in range(128)]
    )
    paces = [Pace(rank=rank, steps=120_400, steps_per_second=2.25, waiting_share=0.12) for rank in range(1024)]
    return JobStatus(world=1024, rows=rows(snapshot), ranks=paces)


@pytest.mark.parametrize("width", [80, 160])
def test_1024_ranks_fit_the_screen_with_every_figure_and_the_odd_rank(width):
    console = Console(width=width, color_system=None)
    with console.capture() as captured:
        console.print(top.screen(job_of_1024_ranks(), Report(program="train.py"), [2, 2.25] * 200, width, 24))
    lines = captured.get().splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= width and "\x1b" not in captured.get()
    odd = next(line for line in lines if line.startswith("700 "))
    assert odd.split()[:10] == ["700", "gpu-087", "idle", "train.py:900", "120,400", "2.25", "12%", "97%", "71G", "64°"]
    assert ("x = a[b]" in odd) == (width > 80) and "more ranks" in captured.get()
