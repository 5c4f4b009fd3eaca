"""`rankcall attach` on one host. test_attach_hosts.py has the hangs."""

import contextlib
import json
import os
import shutil
import subprocess

import psutil
import pytest

from support.launching import free_port, until
from support.servers import needs

pytestmark = needs("py-spy")


@pytest.fixture
def start(bench):
    """Starts a rank as another launcher would."""
    started = []

    def start(world=1, rank=0):
        env = {**os.environ, "RANK": str(rank), "WORLD_SIZE": str(world), "MY_TOKEN": "hunter2-hunter2"}
        started.append(subprocess.Popen(["python", "job.py"], cwd=bench.folder, env=env))
        bench.pids(len(started))
        return started[-1].pid

    yield start
    for process in started:
        process.kill()
        process.wait()


def attach(bench, pid, **options):
    run = bench.start(f"attach --json --html page.html {pid}", **options)
    assert run.wait() == 0, run.stderr
    assert "hunter2" not in run.stdout + (bench.folder / "page.html").read_text()
    return json.loads(run.stdout)


def test_rank_that_works_is_not_accused_and_the_ranks_elsewhere_are_asked_for(bench, start):
    bench.script("up()\nwhile True: pass")
    report = attach(bench, start(world=3))
    assert report["outcome"] == "running"
    assert [finding["summary"] for finding in report["findings"]] == ["ranks 1-2 were not found"]


@pytest.mark.netns  # It needs root too, in order to take a right away.
def test_stall_is_found_and_where_tracing_is_forbidden_the_rest_is_still_told(bench, start):
    bench.script("up(); time.sleep(len('hunter2-hunter2') * 100)")
    pid = start()
    (cause,) = attach(bench, pid)["findings"]
    assert (cause["code"], cause["locations"][0]["line"]) == ("job-stalled", bench.line_of("hunter2"))
    (bench.folder / "py-spy").write_text("#!/bin/sh\nexec setpriv --reuid 65534 " + shutil.which("py-spy") + ' "$@"\n')
    (bench.folder / "py-spy").chmod(0o755)
    (warning,) = attach(bench, pid, env={"PATH": f"{bench.folder}:{os.environ['PATH']}"})["findings"]
    assert "is idle. It waits for a sleep to end." in warning["evidence"][0] and "ptrace_scope" in warning["fix"]


def test_ranks_that_spin_at_one_line_get_what_nccl_reports(bench, start, monkeypatch):
    """A rank waits for its GPU with a busy core. The listener stands for NCCL's, which needs a GPU."""
    monkeypatch.setenv("NCCL_RAS_ADDR", f"localhost:{bench.port}")
    bench.script(f"""
        import ctypes, socket, threading
        listener = socket.create_server(("127.0.0.1", {bench.port}))
        def serve():
            with listener.accept()[0] as connection:
                connection.recv(100)
                connection.sendall(b"OK\\nErrors\\n======\\n\\nDEAD\\n  1 job process is considered dead\\n")
        threading.Thread(target=serve, daemon=True).start()
        libc, lock = ctypes.CDLL(None), ctypes.pointer(ctypes.c_int())
        libc.pthread_spin_init(lock, 0)
        libc.pthread_spin_lock(lock)
        up(); libc.pthread_spin_lock(lock)  # spins
    """)
    (warning,) = attach(bench, start())["findings"]
    assert warning["locations"][0]["line"] == bench.line_of("# spins")
    assert "NCCL's RAS reports DEAD: 1 job process" in warning["evidence"][-1]


def test_process_without_ranks_is_refused_with_the_reason(bench):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        run = bench.start(f"attach {other.pid}")
        assert (run.wait(), "no rank was found" in run.stderr) == (2, True)


SPAWNS = """
    import torch, torch.distributed as dist

    def work(index):
        os.environ.update(RANK=str(index), WORLD_SIZE="3")
        dist.init_process_group("gloo")
        loader = iter(torch.utils.data.DataLoader(range(9), num_workers=1, multiprocessing_context=sys.argv[2]))
        next(loader)
        dist.barrier()
        pathlib.Path(f"up-{index}").write_text(str(os.getpid()))
        if index == 1:
            time.sleep(600)  # stuck
        dist.barrier()

    if __name__ == "__main__":
        torch.multiprocessing.start_processes(work, nprocs=3, start_method=sys.argv[1])
"""
LIGHTNING = """
    from lightning.fabric import Fabric

    fabric = Fabric(accelerator="cpu", devices=3, strategy="ddp")
    fabric.launch()
    fabric.barrier()
    pathlib.Path(f"up-{fabric.global_rank}").write_text(str(os.getpid()))
    if fabric.global_rank == 1:
        time.sleep(600)  # stuck
    fabric.barrier()
"""
OWN_RANKS = {
    "fork": (SPAWNS, "fork fork"),
    "spawn": (SPAWNS, "spawn spawn"),
    "lightning": (LIGHTNING, ""),
}


@pytest.mark.parametrize(
    "how", ["fork", *(pytest.param(how, marks=pytest.mark.slow) for how in ("spawn", "lightning"))]
)
def test_ranks_that_a_script_starts_itself_are_found_and_their_loaders_are_not_taken_for_ranks(bench, how):
    body, arguments = OWN_RANKS[how]
    if how == "lightning":
        pytest.importorskip("lightning")
    bench.script(body)
    # Under Slurm, the one task that starts the ranks has rank variables of its own.
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "SLURM_PROCID": "0", "SLURM_NTASKS": "1"}
    env |= {"SLURM_JOB_NAME": "bash", "OMP_NUM_THREADS": "1"}
    job = psutil.Popen(["python", "job.py", *arguments.split()], cwd=bench.folder, env={**os.environ, **env})
    try:
        until(lambda: len(list(bench.folder.glob("up-*"))) == 3)
        (cause,) = until(lambda: (report := attach(bench, job.pid))["outcome"] == "failed" and report["findings"])
        (bench.folder / "py-spy").symlink_to(shutil.which("false"))
        (untraced,) = attach(bench, job.pid, env={"PATH": f"{bench.folder}:{os.environ['PATH']}"})["findings"]
    finally:
        for process in [*job.children(recursive=True), job]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        job.wait()
    assert (cause["code"], cause["summary"]) == ("rank-stuck", "rank 1 is idle, while ranks 0, 2 wait in barrier")
    assert cause["locations"][0]["line"] == bench.line_of("# stuck")
    assert untraced["summary"] == "the stack of ranks 0-2 could not be read"
    assert f"Rank 1 is pid {(bench.folder / 'up-1').read_text()} " in untraced["evidence"][1]
