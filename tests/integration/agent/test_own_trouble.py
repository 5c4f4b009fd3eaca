"""A job that makes progress survives rankcall's own trouble, and secrets stay out of all that we write."""

import contextlib
import json
import os
import stat
import subprocess
import time

import pytest

from support.launching import PRELUDE, read_report, until
from support.written import contents


def test_job_survives_a_run_folder_that_cannot_be_made(bench):
    bench.script("print('trained')")
    run = bench.start("torchrun --run_dir job.py/run job.py")
    assert (run.wait(), run.stdout) == (0, "trained\n")
    assert run.stderr.count("warning[watch-degraded]: the run folder") == 1


@pytest.mark.netns
@pytest.mark.parametrize("spoil", ["cat /dev/zero > disk/filler", "mount -o remount,ro disk"])
def test_job_survives_a_full_or_read_only_run_folder(bench, spoil):
    bench.script("print('trained')")
    prepare = f'mkdir disk && mount -t tmpfs -o size=64k tmpfs disk; {spoil}; exec "$@"'
    run = bench.start("torchrun --run_dir disk/run job.py", prefix=["unshare", "--mount", "sh", "-c", prepare, "sh"])
    assert (run.wait(), run.stdout) == (0, "trained\n")
    assert "cannot be written" in run.stderr


def test_job_survives_a_closed_output_pipe(bench):
    bench.script("up()")
    reader, writer = os.pipe()
    os.close(reader)
    for run in [bench.node(rank, stdout=writer, stderr=writer) for rank in range(2)]:
        run.succeeds()
    os.close(writer)


def test_blocked_output_pipe_holds_up_neither_the_job_nor_its_report(bench):
    bench.script("up()")
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(writer, b"." * 4096)
    os.set_blocking(writer, True)
    blocked = bench.node(0, stderr=writer)
    os.close(writer)
    bench.node(1).succeeds()
    until(lambda: blocked.report["outcome"] == "ok")
    with open(reader, "rb") as screen:
        assert b"this is node 0" in screen.read()
    blocked.succeeds()


# Puts the time of day forward by as many days as the file `days` has bytes.
SHIFTED_CLOCK = """
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
int clock_gettime(clockid_t clock, struct timespec *now) {
    struct stat days;
    int result = syscall(SYS_clock_gettime, clock, now);
    if (clock == CLOCK_REALTIME && stat("days", &days) == 0) now->tv_sec += days.st_size * 86400;
    return result;
}
"""


def test_jump_of_the_clock_trips_no_timeout(bench):
    library = bench.folder / "clock.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=SHIFTED_CLOCK, text=True, check=True)
    bench.script("before = time.time(); up(); hold(); print(round((time.time() - before) / 86400))")
    main = bench.node(0, "--hang_timeout 1m", env={"LD_PRELOAD": str(library)})
    main.finding("node-missing")
    (bench.folder / "days").write_text("..")
    worker = bench.node(1, env={"LD_PRELOAD": str(library)})
    bench.pids(2)
    (bench.folder / "days").write_text(".....")
    time.sleep(1)
    bench.go()
    assert (main.succeeds().stdout, worker.succeeds().stdout) == ("3\n", "3\n")


@pytest.mark.netns
@pytest.mark.spares("node-lost")
def test_control_link_that_is_cut_comes_back_and_still_carries_the_verdict(hosts):
    network = hosts(2)
    launchers = []
    for rank, host in enumerate(network.hosts):
        (host.home / "job.py").write_text(PRELUDE + "up(); hold(); sys.exit(5) if RANK else time.sleep(900)")
        flags = f"--nnodes 2 --node_rank {rank} --master_addr node0 --run_dir run job.py"
        launchers.append(host.start(["rankcall", "torchrun", *flags.split()], "log"))
    main, worker = (host.home for host in network.hosts)
    until(lambda: (main / "up-0").exists() and (worker / "up-1").exists())
    network.hosts[0].filter_input("meta l4proto tcp reject with tcp reset")
    until(lambda: all("no contact" in (home / "log").read_text() for home in (main, worker)))
    network.hosts[0].nft("delete table inet lab")
    until(lambda: "is back" in (worker / "log").read_text())
    (worker / "go").touch()
    assert [launcher.wait(60) for launcher in launchers] == [1, 1]
    for home in (main, worker):
        codes = [finding["code"] for finding in read_report(home / "run")["findings"]]
        assert (codes[0], "node-lost" in codes) == ("rank-crashed", False)


def test_on_finding_gets_the_report_and_cannot_harm_the_job(bench):
    bench.script("raise ValueError('$(touch injected)')")
    run = bench.start("torchrun --on_finding 'cat > heard.json; exit 7' job.py")
    cause = run.fails("rank-crashed")
    assert json.loads((bench.folder / "heard.json").read_text())["findings"][0] == cause
    assert "on_finding command exited with 7" in run.stderr
    assert not (bench.folder / "injected").exists()


def test_ignored_code_neither_prints_nor_stops_the_other_ranks(bench):
    bench.script("sys.exit(1) if RANK else (time.sleep(2), print('finished'))")
    run = bench.start("torchrun --nproc_per_node 2 --ignore rank-crashed,env-typo job.py", {"NCC_DEBUG": "INFO"})
    assert (run.wait(), run.stdout) == (1, "finished\n")
    assert "rank-crashed" not in run.stderr
    assert "env-typo" not in run.stderr


def test_planted_secrets_are_in_nothing_that_we_write(bench):
    secrets = ["plantedInVariable1", "plantedInArgument2", "plantedInUrl3", "plantedInToken4", "plantedInSource5"]
    bench.script("""
        os.close(2)
        dict(api_key="plantedInSource5")[" ".join([os.environ["HF_TOKEN"], *sys.argv[1:]])]
    """)
    env = {"HF_TOKEN": secrets[0], "RANKCALL_TOKEN": secrets[3], "NCCL_DEBUG_FILE": f"s3://me:{secrets[2]}@bucket/x"}
    script = f"job.py --hub_token {secrets[1]} --data https://me:{secrets[2]}@example.invalid/set"
    runs = [bench.node(rank, script=f"{script} --node {rank}", env=env) for rank in range(2)]
    for run in runs:
        assert "<redacted>" in run.fails("rank-crashed")["summary"]
    assert bench.start(f"explain {runs[0].run_dir} --html page.html").wait() == 0
    assert bench.start(f"launch --dry_run --cpu {script}", env).wait() == 0
    assert bench.start("env", env).wait() == 0
    assert bench.start(f"launch --nonsense {script}", env).wait() == 2
    assert bench.start(f"srun torchrun {script}", env).wait() == 2
    written = [path for path in bench.folder.rglob("*") if path.is_file() and path.name != "job.py"]
    assert len(written) > 20
    assert [(path.name, secret) for path in written for secret in secrets if secret.encode() in contents(path)] == []


def test_run_folder_is_private_to_its_user(bench):
    bench.script("sys.exit(1)")
    run = bench.start("torchrun job.py", umask=0)
    run.fails("rank-crashed")
    assert {stat.S_IMODE(path.stat().st_mode) for path in [run.run_dir, *run.run_dir.rglob("*")]} == {0o700, 0o600}


def test_escape_codes_and_odd_bytes_in_an_error_stay_text(bench):
    bench.script(r"os.close(2); raise ValueError('\x1b]0;owned\x07 \udcff')")
    run = bench.start("torchrun job.py")
    run.fails("rank-crashed")
    assert "owned" in run.stderr
    assert "\x1b" not in run.stderr


def test_ordinary_values_under_secret_names_do_not_keep_nodes_from_meeting(bench):
    bench.script("")
    flags, script, env = "--join_timeout 60", "job.py --config_key default", {"AUTH_HOST": "127.0.0.1"}
    for run in [bench.node(rank, flags, script=script, env=env) for rank in range(2)]:
        run.succeeds()


def test_job_runs_from_a_working_folder_that_has_been_deleted(bench):
    bench.script("print('trained')")
    prefix = ["sh", "-c", 'mkdir gone && cd gone && rmdir ../gone && exec "$@"', "sh"]
    assert bench.start(f"torchrun --standalone {bench.folder}/job.py", prefix=prefix).succeeds().stdout == "trained\n"
