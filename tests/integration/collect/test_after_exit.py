"""Ranks that die of their host: a cgroup's OOM kill (in a made-up cgroup tree), a full /dev/shm and a full disk."""

import pytest

from support.on_hosts import failed, run

MADE_UP_CGROUP = """mount -t tmpfs none /sys/fs/cgroup && cd /sys/fs/cgroup && echo 314572800 > memory.max &&
echo 'oom_kill 4' > memory.events && cd "$OLDPWD" && exec "$@" """

OVERRUNS_SHM = """
import mmap
file = open("/dev/shm/batch", "w+b")
file.truncate(1 << 24)
mmap.mmap(file.fileno(), 0).write(bytes(1 << 24))
"""


@pytest.mark.netns
@pytest.mark.parametrize(
    ("kills", "code"),
    [
        pytest.param(5, "host-out-of-memory", marks=pytest.mark.fires("host-out-of-memory")),
        pytest.param(4, "rank-killed", marks=pytest.mark.spares("host-out-of-memory")),
    ],
)
def test_sigkill_is_an_oom_kill_only_if_the_cgroups_count_has_risen(bench, kills, code):
    bench.script(f"""
        pathlib.Path("/sys/fs/cgroup/memory.events").write_text("oom_kill {kills}")
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    cause = bench.start("launch --cpu job.py", prefix=["unshare", "--mount", "sh", "-c", MADE_UP_CGROUP, "sh"]).fails(
        code
    )
    assert ("may use 300 MiB" in str(cause["evidence"])) == (code == "host-out-of-memory")


@pytest.mark.netns
@pytest.mark.fires("shm-too-small")
def test_the_test_that_lied_exit_code_minus_7_in_a_container(hosts):
    network = hosts(1)
    network.hosts[0].shm = "8m"
    (network.hosts[0].home / "job.py").write_text(OVERRUNS_SHM)
    cause = failed(run(network, "launch", "--cpu job.py"), "shm-too-small")
    assert cause["certainty"] == "proven" and "--shm-size" in cause["fix"]


@pytest.mark.fires("disk-full")
def test_rank_that_finds_a_disk_full(bench):
    bench.script("os.write(os.open('/dev/full', os.O_WRONLY), b'weights')")
    assert bench.start("torchrun --standalone job.py").fails("disk-full")["locations"][0]["line"] == bench.line_of(
        "/dev/full"
    )
